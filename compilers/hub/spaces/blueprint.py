"""What a package made by other tools takes. It states that only in the C++ source that it carries."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ...backends import pt2
from ...support.errors import MALFORMED, BuildError, summary


@dataclass(frozen=True)
class PackageInput:
    """The dtype, sizes and strides that a package requires of an input or a constant."""

    dtype: str
    #: By axis, and only where the size or stride is fixed.
    sizes: dict[int, int]
    strides: dict[int, int]


@dataclass(frozen=True)
class Blueprint:
    """The device, arguments, constants and result of a foreign package."""

    device: str
    #: How many arguments it takes by position.
    positional: int
    keywords: list[str]
    inputs: list[PackageInput]
    constants: dict[str, PackageInput]
    #: The structure of the result, as torch serialises it.
    result: str


def read_blueprint(file: Path) -> Blueprint:
    """Read a package's blueprint without running its code. Raise BuildError if it can't be read."""
    with pt2.opened(file) as archive:
        files = pt2.read_model(archive)
    try:
        source = next(text for name, text in files.items() if name.endswith("wrapper.cpp")).decode()
        metadata = json.loads(next(text for name, text in files.items() if name.endswith("metadata.json")))
        in_spec = json.loads(_text("in_spec_", source))[1]  # it follows the version of the format
        args, kwargs = in_spec["children_spec"]
        inputs = [_input(name, source) for name in re.findall(r'inputs_info_\[\d+\]\.name = "(\w+)"', source)]
        fields: dict[str, dict[str, str]] = {}
        for number, field, value in re.findall(r"constants_info_\[(\d+)\]\.(\w+) = (.*);", source):
            fields.setdefault(number, {})[field] = value
        constants = {found["original_fqn"].strip('"'): _constant(found) for found in fields.values()}
        if not all(isinstance(getattr(torch, slot.dtype), torch.dtype) for slot in [*inputs, *constants.values()]):
            raise ValueError("a type is unknown")
        positional = len(args["children_spec"])
        keywords = json.loads(kwargs["context"])
        device = metadata["AOTI_DEVICE_KEY"]
        return Blueprint(device, positional, keywords, inputs, constants, _text("out_spec_", source))
    except (StopIteration, *MALFORMED) as error:
        raise BuildError(f"the package does not show which inputs it takes ({summary(error)})") from error


def _text(variable: str, source: str) -> Any:
    """Return the first string that the C++ source assigns to a variable. Raise IndexError if there is none."""
    literal = re.findall(rf"{variable} = (.*);", source)[0]
    if literal.startswith('R"('):  # a raw string
        return literal[len('R"(') : -len(')"')]
    return json.loads(literal)


def _input(name: str, source: str) -> PackageInput:
    """Return what the input checks in the C++ source require of the named input."""

    def fixed(kind: str) -> dict[int, int]:
        return {int(axis): int(number) for number, axis in re.findall(rf"\((\d+) != {name}_{kind}\[(\d+)\]", source)}

    dtype = re.findall(rf"{name}_expected_dtype = aoti_torch_dtype_(\w+)", source)[0]
    return PackageInput(dtype, fixed("size"), fixed("stride"))


def _constant(fields: dict[str, str]) -> PackageInput:
    """Return what a constant must be, from the C++ text of its `constants_info_` fields."""

    def by_axis(name: str) -> dict[int, int]:
        return dict(enumerate(map(int, re.findall(r"\d+", fields[name]))))

    sizes, strides = by_axis("shape"), by_axis("stride")
    return PackageInput(re.findall(r"cached_torch_dtype_(\w+)", fields["dtype"])[0], sizes, strides)
