"""Find a model's repeated blocks by its structure alone."""

from collections.abc import Iterator

from torch import nn

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """Return, by path, the outermost composite modules of any class that the model keeps in a list.

    One listed instance is enough, and makes unlisted ones of its class blocks too. A module that holds a stack is
    passed over for what is in it. The model itself is never among them.
    """
    listed = {type(child) for parent in model.modules() if isinstance(parent, _LISTS) for child in parent.children()}

    def search(parent: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        """Yield the path and module of each block under `parent`, without looking inside blocks."""
        for name, child in parent.named_children():
            if type(child) in listed and _is_composite(child) and not _holds_a_stack(child):
                yield prefix + name, child
            else:
                yield from search(child, f"{prefix}{name}.")

    return dict(search(model, ""))


def find_pieces(block: nn.Module) -> dict[str, nn.Module]:
    """Return, by path and at any depth, the parts of a block that are worth compiling when the whole can't be.

    Each has a `forward`, a matrix weight and at least two working leaves. Pieces may lie within one another.
    """
    parts = {path: part for path, part in block.named_modules() if path and _is_callable(part) and _multiplies(part)}
    return {path: part for path, part in parts.items() if _count_working_leaves(part) > 1}


def is_flat(module: nn.Module) -> bool:
    """Say whether a module computes with layers of its own, and holds nothing deeper.

    It must have a `forward`, a parameter and at least one submodule.
    """
    has_only_layers = not is_leaf(module) and all(map(is_leaf, module.children()))
    return has_only_layers and _is_callable(module) and _has_weights(module)


def is_leaf(module: nn.Module) -> bool:
    """Say whether a module has no submodules."""
    return next(module.children(), None) is None


def _is_callable(module: nn.Module) -> bool:
    """Say whether a module's class defines or inherits a `forward` other than that of `nn.Module`."""
    return type(module).forward is not nn.Module.forward


def _has_weights(module: nn.Module) -> bool:
    """Say whether a module or any of its submodules has a parameter."""
    return next(module.parameters(), None) is not None


def _multiplies(module: nn.Module) -> bool:
    """Say whether a module holds a parameter of two or more axes, as a matmul or a convolution takes."""
    return any(weight.ndim > 1 for weight in module.parameters())


def _is_composite(module: nn.Module) -> bool:
    """Say whether a module has submodules, weights and a `forward`, and is not just a list of modules."""
    return not isinstance(module, _LISTS) and not is_leaf(module) and _is_callable(module) and _has_weights(module)


def _holds_a_stack(module: nn.Module) -> bool:
    """Say whether a module holds a stack: a `ModuleList` with several composite modules of one class.

    A stack's length varies from place to place, so its members are the unit that repeats. Experts are no stack.
    """
    lists = {path: part for path, part in module.named_modules() if isinstance(part, nn.ModuleList)}
    stacks = [part for path, part in lists.items() if not path.endswith("experts")]
    classes_by_stack = [
        [type(member) for member in stack if member is not None and _is_composite(member)] for stack in stacks
    ]
    return any(len(set(classes)) < len(classes) for classes in classes_by_stack)


def _count_working_leaves(module: nn.Module) -> int:
    """Count the leaf modules within a module, leaving out `Dropout` and `Identity`."""
    return sum(is_leaf(part) and not isinstance(part, nn.Dropout | nn.Identity) for part in module.modules())
