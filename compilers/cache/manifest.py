"""What is known of a package without opening it. The cache and a repository's index both store this."""

import re
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from ..ir.program import IN_PLACE
from ..ir.sizes import ShapeGuards, is_expression
from ..passes.recipes import Recipe
from ..support.digests import STORED_NAMES

T = TypeVar("T", bound="Description")


@dataclass(frozen=True)
class Description:
    """What a package is for: its block, program, machine, Inductor options, sizes and derived weights."""

    block: str
    program: str
    machine: dict[str, str]
    options: dict[str, Any]
    shape_guards: ShapeGuards
    recipes: list[Recipe]

    @property
    def writes_in_place(self) -> bool:
        """Whether the package writes into its inputs, as the block does."""
        return self.program.endswith(IN_PLACE)

    @classmethod
    def read(cls: type[T], document: Any) -> T:
        """Return the description in a JSON document. Raise one of `errors.MALFORMED` if it is malformed.

        An unknown field is passed over, but not in recipes or shape guards.
        """
        known = {field.name: document[STORED_NAMES.get(field.name, field.name)] for field in fields(cls)}
        known["shape_guards"] = ShapeGuards(**known["shape_guards"])
        known["recipes"] = [Recipe(**recipe) for recipe in known["recipes"]]
        result = cls(**known)
        if not result._is_well_formed():
            raise ValueError("a package's names or sizes are malformed")
        return result

    def _is_well_formed(self) -> bool:
        """Say whether the names, size expressions and recipes' inputs have the right types."""
        texts = [self.block, self.program, *self.machine, *self.machine.values(), *self.options.keys()]
        lists = [self.shape_guards.required, self.shape_guards.assumed, *[recipe.size for recipe in self.recipes]]
        has_sizes = all(type(sizes) is list and all(map(is_expression, sizes)) for sizes in lists)
        has_inputs = all(type(recipe.input) is int for recipe in self.recipes)
        return has_sizes and has_inputs and all(type(text) is str for text in texts)


@dataclass(frozen=True)
class Manifest(Description):
    """A package in the cache."""

    file: str
    backend: str

    def _is_well_formed(self) -> bool:
        """Also check that the file is named as the store names files, and that the backend is a string."""
        is_named = re.fullmatch(r"[0-9a-f]{32}\.[a-z0-9]+", self.file) and type(self.backend) is str
        return bool(is_named) and super()._is_well_formed()
