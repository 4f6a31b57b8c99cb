"""Content hashes."""

import hashlib
import json
from typing import Any


def encode(document: Any) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()


def digest_bytes(data: bytes) -> str:
    """Return 128 bits of SHA-256, which keeps paths short enough for Windows."""
    return hashlib.sha256(data).hexdigest()[:32]


def digest(document: Any) -> str:
    return digest_bytes(encode(document))
