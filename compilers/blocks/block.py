"""A block as the compiler sees it: structure, attributes and weights."""

import functools
import inspect
import types
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..ir.program import Program
from ..support.digests import digest
from ..support.writes import storage_address
from .arguments import dtype_name
from .callouts import SIZED_LAYERS
from .discovery import is_leaf
from .host import HostWeights
from .parts import Layer, Part, Weight
from .routing import CompiledMethod, Router, Trigger
from .values import qualified_name
from .watch import Watch

#: The attributes of a module that are no part of its own state.
MACHINERY = (frozenset(vars(nn.Module())) - {"training"}) | {"forward"}
_GLOBAL_HOOKS = (nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks)


class Block:
    """A reading of one module. `unchanged()` covers its structure and weights, and guards cover its attributes."""

    def __init__(
        self,
        module: nn.Module,
        source: HostWeights,
        dtype: torch.dtype,
        device: torch.device,
        layer_dtypes: Mapping[str, torch.dtype] | None = None,
    ) -> None:
        """Read the module's parts and weights, and start to watch them.

        `layer_dtypes` names, by path, the layers that compute in another dtype than the block's.
        """
        self.module = module
        self.dtype = dtype
        self.device = device
        self._layer_dtypes = layer_dtypes or {}
        self.weights: list[Weight] = []
        #: Why the block can't be traced whole, if that is plain without trying.
        self.obstacle = "a forward hook is registered for all modules" if any(_GLOBAL_HOOKS) else None
        self._source = source
        self._watch = Watch()
        for hooks in _GLOBAL_HOOKS:
            self._watch.length(hooks)
        with source.reading():
            self.parts = [self._read(path, part) for path, part in module.named_modules(remove_duplicate=False)]
        self._resident = [weight.resident for weight in self.weights if weight.resident is not None]
        self._addresses = list(map(storage_address, self._resident))
        self.is_resident = len(self._resident) == len(self.weights)
        self.calls_out = any(part.called_out for part in self.parts)
        methods_by_class = {type(part.module): part.layer.methods for part in self.parts}
        for cls, names in methods_by_class.items():
            for name in names:
                self._watch.lookup(getattr, cls, name)
        self.rounds_inputs = self.calls_out or any(part.layer.rounds_input for part in self.parts)
        parts = [(part.path, qualified_name(part.layer.traced_as), part.called_out) for part in self.parts]
        weights = [(weight.name, weight.shape, dtype_name(weight.dtype)) for weight in self.weights]
        self.key = digest([parts, weights])

    @functools.cached_property
    def traced_weight_count(self) -> int:
        """The number of elements in the matrix weights that its program multiplies by, and Python doesn't."""
        return matrix_size(p.module for p in self.parts if not p.called_out and not p.layer.multiplies_in_python)

    def unchanged(self) -> bool:
        """Say whether the module still has the structure, and its resident weights the addresses, that were read."""
        return self._watch.unchanged() and list(map(storage_address, self._resident)) == self._addresses

    def in_compute_dtypes(self, program: Program) -> "Block":
        """Read the block again if its program shows that some layers' weights are fetched in the wrong dtype.

        They are first taken to have the block's. But an fp32 residual may pass fp16 layers, whose weights would be
        widened and narrowed again, and an fp16 block may hold an fp32 layer, whose weights would lose digits. Return
        the new reading, or this one if nothing is wrong or it already has `layer_dtypes`.
        """
        if not program.weight_casts or self._layer_dtypes:
            return self
        dtypes = {}
        for part in self.parts:
            dense = [i for i in part.weights if part.layer.fetch and self.weights[i].name not in part.layer.dtypes]
            casts = {program.weight_casts.get(program.first_weight + index) for index in dense}
            dtype = casts.pop() if len(casts) == 1 else None
            if dtype is None:
                continue
            loses_digits = any(each.dtype != self.dtype and each.itemsize > 1 for each in self._stored(part))
            if dtype.itemsize <= self.dtype.itemsize or loses_digits:  # else the cast is as well in the program
                dtypes[part.path] = dtype
        return Block(self.module, self._source, self.dtype, self.device, dtypes) if dtypes else self

    def rewind_point(self) -> Callable[[], bool]:
        """Return a function that undoes the effects of fetching the block's weights from now on.

        That function says whether it had anything to undo.
        """
        return self._source.rewind_point(self.module)

    def current_weights(self, stack: ExitStack) -> list[Tensor]:
        """Return the weights to compute with, valid until the stack closes.

        They are on the block's device, in the order of `weights`. Those that are not resident are uploaded or cast
        anew.
        """
        if self.is_resident:
            return list(self._resident)
        parts = [part for part in self.parts if part.weights]
        away = [part for part in parts if any(tensor.device != self.device for tensor in self._stored(part))]
        uploaded: dict[str, Sequence[Tensor]] = {}
        stack.callback(uploaded.clear)  # they are freed last, once their stream has been told to wait for the block
        with self._source.uploading(self.module, self.parts, self.device, stack) if away else nullcontext():
            uploaded |= {part.path: self._fetch(part, stack) for part in away}
        return [tensor for part in parts for tensor in uploaded.get(part.path) or self._fetch(part, stack)]

    def pin_weights(self, stack: ExitStack) -> tuple[Hashable, ...] | None:
        """Keep the stored weights in place until the stack closes, and return a key for their addresses and layouts.

        These are what `current_weights` reads. None means that the weights move. That is, one is on another device or
        its layer can't pin it. What was pinned by then stays so.
        """
        stored = list(self._resident)
        if not self.is_resident:
            for part in self.parts:
                if part.layer.fetch is None:
                    stored += self._stored(part)
                    continue
                pinned = None if part.layer.pin is None else part.layer.pin(stack)
                if pinned is None:
                    return None
                stored += pinned
        if any(tensor.device != self.device for tensor in stored):
            return None
        return (*map(Tensor.data_ptr, stored), *map(Tensor.is_contiguous, stored))

    def weight_names(self) -> list[str]:
        """Return each weight's dotted path within the block, in the order of `weights`."""
        return [f"{part.path}.{self.weights[index].name}".lstrip(".") for part in self.parts for index in part.weights]

    def _stored(self, part: Part) -> list[Tensor]:
        """Return a part's tensors as its module holds them now.

        Those that were None at the reading are left out.
        """
        return [getattr(part.module, name) for name, tensor in part.tensors.items() if tensor is not None]

    def _fetch(self, part: Part, stack: ExitStack) -> Sequence[Tensor]:
        """Return a part's weights on the block's device and in their compute dtypes, valid until the stack closes."""
        if part.layer.fetch is not None:
            return part.layer.fetch(stack)
        pairs = zip(self._stored(part), part.weights, strict=True)
        return [tensor.as_subclass(Tensor).to(self.device, self.weights[index].dtype) for tensor, index in pairs]

    def _read(self, path: str, module: nn.Module) -> Part:
        """Return the part for one module. Also watch it, and add its weights or note the obstacle that it is."""
        dtype = self._layer_dtypes.get(path, self.dtype)
        layer = self._source.layer(module, dtype, self.device)
        own = {name: value for name, value in vars(module).items() if self._is_state(name, value)}
        tensors = {**module._parameters, **module._buffers}
        tensors |= {name: value for name, value in own.items() if isinstance(value, Tensor) and self._knows(name)}
        attributes = {name: value for name, value in own.items() if name not in tensors} | layer.attributes
        part = Part(path, module, layer, attributes, tensors)
        # A host's reading of a layer may rest on any attribute but torch's own, which guards cover.
        torch_attributes = {"training", *getattr(type(module), "__constants__", ())}
        host_attributes = (own.keys() - torch_attributes) | layer.attributes.keys()
        is_plain_layer = layer == Layer(type(module))
        self._observe(module, own.keys() & tensors if is_plain_layer else host_attributes)

        if patch := _patch_on(part):
            part.patch = patch
            part.called_out = bool(path) and _may_call_out(part, self._source)
            if not part.called_out:
                self.obstacle = f"{path or 'it'} has {patch}"
        elif layer.fetch is not None:
            for name, shape in layer.shapes.items():
                self._add(part, Weight(tuple(shape), layer.dtypes.get(name, dtype), module, name, None))
        else:
            for name, tensor in tensors.items():
                if tensor is not None:
                    self._add(part, self._stored_weight(module, name, tensor))
        return part

    def _is_state(self, name: str, value: Any) -> bool:
        """Say whether an attribute is the module's own, and no bookkeeping of torch's, the host's or ours."""
        return (
            name not in MACHINERY and not self._source.ignores(name) and not isinstance(value, CompiledMethod | Trigger)
        )

    def _knows(self, name: str) -> bool:
        """Say whether a method of any of the block's classes mentions this attribute name.

        A tensor that a pack has parked on a block is no input. If code does use it, the trace stops there.
        """
        classes: set[type] = set(map(type, self.module.modules()))
        return any(name in _names_in(kind) for kind in classes)

    def _add(self, part: Part, weight: Weight) -> None:
        """Append a weight to the block's, and note its index in the part."""
        part.weights.append(len(self.weights))
        self.weights.append(weight)

    def _stored_weight(self, module: nn.Module, name: str, tensor: Tensor) -> Weight:
        """Describe a stored tensor as a weight, which is resident if it can be passed as it is.

        A one-byte float, such as fp8, gets the block's dtype. Any other tensor keeps its own.
        """
        # Older GPUs can't compile a read of fp8, so such weights are widened outside the graph.
        dtype = self.dtype if tensor.is_floating_point() and tensor.element_size() == 1 else tensor.dtype
        is_ready = type(tensor) in (Tensor, nn.Parameter) and (tensor.device, tensor.dtype) == (self.device, dtype)
        return Weight(tuple(tensor.shape), dtype, module, name, tensor if is_ready else None)

    def _observe(self, module: nn.Module, attributes: Collection[str]) -> None:
        """Watch these attributes of a module, and its `forward`, parameters, buffers, submodules, class and hooks.

        An attribute that is a list has its length watched too. Of hooks, only the number is watched.
        """
        watch = self._watch
        watch.entries(vars(module), [*attributes, "forward"])
        for value in map(vars(module).get, attributes):
            if type(value) is list:
                watch.length(value)
        forward = vars(module).get("forward")
        if type(forward) is Router:
            watch.entries(vars(forward), ["replaced"])
        for members in (module._parameters, module._buffers, module._modules):
            watch.entries(members, members)
            watch.length(members)
        watch.lookup(getattr, module, "__class__")
        watch.length(module._forward_hooks)
        watch.length(module._forward_pre_hooks)


@functools.lru_cache(maxsize=256)
def _names_in(kind: type) -> set[str]:
    """Return the names and string constants in a class's methods, leaving out those of `nn.Module`.

    Properties, static and class methods, and nested functions are not searched.
    """
    members = [member for base in kind.__mro__ if base is not nn.Module for member in vars(base).values()]
    codes = [
        member.__code__
        for member in map(inspect.unwrap, filter(inspect.isfunction, members))
        if inspect.isfunction(member)
    ]
    return {name for code in codes for name in (*code.co_names, *code.co_consts) if type(name) is str}


def matrix_size(modules: Iterable[nn.Module]) -> int:
    """Count the elements of these modules' own parameters that have two or more axes.

    Submodules' parameters don't count, and a tied one counts each time.
    """
    weights = [weight for module in modules for weight in module._parameters.values() if weight is not None]
    return sum(weight.numel() for weight in weights if weight.ndim > 1)


def is_own_method(module: nn.Module, value: Any) -> bool:
    """Say whether a value is a method that is bound to this module."""
    return type(value) is types.MethodType and value.__self__ is module


def _may_call_out(part: Part, source: HostWeights) -> bool:
    """Say whether calling out to a layer is sure to give what eager gives. Its result's size must be known too."""
    module = part.module
    has_known_size = isinstance(module, SIZED_LAYERS) or type(getattr(module, "out_features", None)) is int
    has_other_patches = module._forward_hooks or module._forward_pre_hooks or _replaced_methods(part) - {"forward"}
    return has_known_size and is_leaf(module) and not has_other_patches and source.is_self_contained(module)


def _patch_on(part: Part) -> str | None:
    """Say what makes a module run Python that a graph can't hold. None means that nothing does.

    Only the first cause is named. Hooks on the block itself don't count.
    """
    module = part.module
    if replaced := _replaced_methods(part):
        return f"a replaced {min(replaced)}()"
    # Hooks on the block itself run around its router, as usual.
    if part.path and (module._forward_hooks or module._forward_pre_hooks):
        return "a forward hook"
    is_wrapped = part.layer.fetch is None and any(hasattr(t, "__tensor_flatten__") for t in part.tensors.values())
    return "weights that only its own code can use" if part.layer.opaque or is_wrapped else None


def _replaced_methods(part: Part) -> set[str]:
    """Name the methods of a part's class that an attribute of the instance replaces.

    `extra_repr`, our own routers and compiled methods, and the class's own method bound again don't count.
    """
    module = part.module
    replaced = set()
    forward = vars(module).get("forward")
    if type(forward) is Router:
        forward = forward.replaced
    # Undoing an object patch leaves the class's own method behind as an instance attribute.
    for name, value in [("forward", forward), *part.attributes.items()]:
        if not callable(value) or isinstance(value, CompiledMethod) or name == "extra_repr":  # torchao sets that
            continue
        method = getattr(type(module), name, None)
        is_restored = is_own_method(module, value) and getattr(value, "__func__", None) is method
        if isinstance(method, types.FunctionType | CompiledMethod) and not is_restored:
            replaced.add(name)
    return replaced
