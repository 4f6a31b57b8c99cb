"""The index of published packages. docs/hub.md describes the format."""

import json
import re
from dataclasses import asdict, dataclass, fields
from typing import Any

from ..errors import BuildError, summary
from ..recipes import Recipe
from ..sizes import Contract, is_expression

FORMAT = 1
MOST_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Entry:
    sha256: str
    block: str
    program: str
    machine: dict[str, str]
    options: dict[str, Any]
    contract: Contract
    recipes: list[Recipe]

    @property
    def file(self) -> str:
        return f"packages/{self.sha256}.pt2"

    @classmethod
    def read(cls, document: dict[str, Any]) -> "Entry":
        known = {field.name: document[field.name] for field in fields(cls)}
        parts: dict[str, Any] = {
            "contract": Contract(**known["contract"]),
            "recipes": [Recipe(**recipe) for recipe in known["recipes"]],
        }
        entry = cls(**known | parts)
        texts = [entry.block, entry.program, *entry.machine, *entry.machine.values(), *entry.options.keys()]
        sizes = [*entry.contract.required, *entry.contract.assumed, *[n for r in entry.recipes for n in r.size]]
        if not re.fullmatch("[0-9a-f]{64}", entry.sha256) or {type(text) for text in texts} != {str}:
            raise ValueError("an entry's hash or names are malformed")
        if not all(map(is_expression, sizes)) or any(type(recipe.input) is not int for recipe in entry.recipes):
            raise ValueError("an entry's sizes are malformed")
        return entry


def index_name(variant: str) -> str:
    return f"quickstep.{variant}.json" if variant else "quickstep.json"


def read_index(content: bytes) -> list[Entry]:
    try:
        document = json.loads(content)
        if document["format"] != FORMAT:
            raise BuildError(
                f"the index has format {document['format']!r:.20}, and this Quickstep reads {FORMAT}. Update Quickstep"
            )
        return [Entry.read(entry) for entry in document["packages"]]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise BuildError(f"the index is damaged ({summary(error)})") from error


def write_index(entries: list[Entry], onto: bytes | None = None) -> bytes:
    """Add entries to an index, keeping all that it holds, even fields that a later release has added."""
    document: Any = {"format": FORMAT, "packages": []} if onto is None else json.loads(onto)
    document["packages"] += map(asdict, entries)
    return json.dumps(document, separators=(",", ":")).encode()
