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
    """A published package: its description, and the hash of its file."""

    sha256: str

    @classmethod
    def of(cls, package: Description, sha256: str) -> "IndexEntry":
        """Return the entry for a package whose file has this hash."""
        return cls.read(as_document(package) | {"sha256": sha256})

    @property
    def file(self) -> str:
        """The package's path in the repository."""
        return f"packages/{self.sha256}.pt2"

    def _is_well_formed(self) -> bool:
        """Also check the form of the hash, and the lengths of the block's name and the machine's description."""
        is_short = all(len(text) <= _LONGEST_TEXT for text in (self.block, *self.machine, *self.machine.values()))
        return is_short and bool(re.fullmatch("[0-9a-f]{64}", self.sha256)) and super()._is_well_formed()


def index_name(variant: str) -> str:
    """Return the file name of a variant's index. "" is the unnamed variant."""
    return f"quickstep.{variant}.json" if variant else "quickstep.json"


def read_index(content: bytes) -> list[IndexEntry]:
    """Return the entries of an index. Raise BuildError if it is too large, damaged or of another format.

    An entry that can't be understood is passed over, since a later release may have written it. If that leaves none,
    the index counts as damaged.
    """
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
    """Return the index `onto`, or a new one for None, with the entries added. Raise BuildError if it is full.

    All that it holds is kept, even fields that a later release has added. No file is written, and duplicates are not
    looked for.
    """
    document: Any = {"format": FORMAT, "packages": []} if onto is None else json.loads(onto)
    document["packages"] += map(as_document, entries)
    content = encode(document)
    if len(content) > MAX_BYTES or len(document["packages"]) > _MAX_PACKAGES:
        raise BuildError("its index is full. Publish to another repository, or as another variant")
    return content
