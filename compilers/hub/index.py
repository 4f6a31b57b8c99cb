"""The index of published packages. docs/hub.md describes the format."""

import contextlib
import json
import re
from dataclasses import dataclass
from typing import Any

from ..cache.manifest import Description
from ..support.digests import as_document, encode
from ..support.errors import MALFORMED, BuildError, summary

FORMAT = 1
MAX_BYTES = 16 * 2**20
_MAX_PACKAGES = 10_000
_LONGEST_TEXT = 2000


@dataclass(frozen=True)
class IndexEntry(Description):
    sha256: str

    @classmethod
    def of(cls, package: Description, sha256: str) -> "IndexEntry":
        return cls.read(as_document(package) | {"sha256": sha256})

    @property
    def file(self) -> str:
        return f"packages/{self.sha256}.pt2"

    def _is_well_formed(self) -> bool:
        is_short = all(len(text) <= _LONGEST_TEXT for text in (self.block, *self.machine, *self.machine.values()))
        return is_short and bool(re.fullmatch("[0-9a-f]{64}", self.sha256)) and super()._is_well_formed()


def index_name(variant: str) -> str:
    return f"quickstep.{variant}.json" if variant else "quickstep.json"


def read_index(content: bytes) -> list[IndexEntry]:
    """An entry that can't be understood is passed over, since a later release may have written it."""
    if len(content) > MAX_BYTES:
        raise BuildError(f"the index is past the limit of {MAX_BYTES >> 20} MiB")
    try:
        document = json.loads(content)
        if document["format"] != FORMAT:
            found = f"{document['format']!r:.20}"
            raise BuildError(f"the index has format {found}, and this Quickstep reads {FORMAT}. Update Quickstep")
        if len(document["packages"]) > _MAX_PACKAGES:
            raise BuildError(f"the index is past the limit of {_MAX_PACKAGES} packages")
        entries = []
        for entry in document["packages"]:
            with contextlib.suppress(*MALFORMED):
                entries.append(IndexEntry.read(entry))
        if not entries and document["packages"] != []:
            raise ValueError("no entry can be read. A later Quickstep may have written it")
        return entries
    except MALFORMED as error:
        raise BuildError(f"the index is damaged ({summary(error)})") from error


def write_index(entries: list[IndexEntry], onto: bytes | None = None) -> bytes:
    """Add entries to an index, keeping all that it holds, even fields that a later release has added."""
    document: Any = {"format": FORMAT, "packages": []} if onto is None else json.loads(onto)
    document["packages"] += map(as_document, entries)
    if len(content := encode(document)) > MAX_BYTES or len(document["packages"]) > _MAX_PACKAGES:
        raise BuildError("its index is full. Publish to another repository, or as another variant")
    return content
