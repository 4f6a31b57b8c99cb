"""Stored documents, and their hashes."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

#: Fields that manifests and repositories' indexes, which must keep opening, know by another name.
STORED_NAMES = {"shape_guards": "contract"}


def as_document(record: Any) -> dict[str, Any]:
    """Return a dataclass as nested dicts, with its fields under their stored names."""
    return dataclasses.asdict(record, dict_factory=lambda fields: {STORED_NAMES.get(k, k): v for k, v in fields})


def encode(document: Any) -> bytes:
    """Return a document as compact JSON. The order of its keys is kept, and so counts in a digest."""
    return json.dumps(document, separators=(",", ":")).encode()


def digest_bytes(data: bytes) -> str:
    """Return 128 bits of SHA-256 as 32 hex digits, which keeps paths short enough for Windows."""
    return hashlib.sha256(data).hexdigest()[:32]


def digest(document: Any) -> str:
    """Return the short hash of a document's JSON."""
    return digest_bytes(encode(document))


def file_hash(path: Path) -> str:
    """Return a file's whole SHA-256, as the Hub states it, or "" if there is no such file."""
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else ""
