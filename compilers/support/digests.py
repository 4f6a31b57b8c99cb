"""Content hashes."""

import hashlib
import json
from pathlib import Path
from typing import Any


def encode(document: Any) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()


def digest_bytes(data: bytes) -> str:
    """Return 128 bits of SHA-256, which keeps paths short enough for Windows."""
    return hashlib.sha256(data).hexdigest()[:32]


def digest(document: Any) -> str:
    return digest_bytes(encode(document))


def file_hash(path: Path) -> str:
    """Return the whole SHA-256, as the Hub states it."""
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else ""
