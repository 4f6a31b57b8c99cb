"""Packages made with Hugging Face's `spaces`, or by plain AOTInductor.

They state no platform and check no input. So each is tried in the worker, at each size, before the
server loads it, and then is compared with the eager block like any other.
"""

import importlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ...backends import pt2
from ...blocks.arguments import Call, Spec, dtype_name, flatten, literal, unflatten
from ...blocks.block import Block
from ...blocks.host import Adapter, HostMemory
from ...building.builder import Builder
from ...cache.evidence import TRIAL, Evidence
from ...devices import device_for, toolchain
from ...devices.base import LINUX_ONLY
from ...ir.program import tensors_in
from ...ir.sizes import ShapeGuards
from ...passes.recipes import Recipe
from ...support.digests import digest, file_hash
from ...support.errors import MALFORMED, BuildError, TransientBuildError, UserError, is_out_of_memory, summary
from ...support.tasks import Poll
from ...tracing.trace import Trace
from ..address import parse_address
from ..repository import Repository
from ..trust import require_trust
from .blueprint import Blueprint, read_blueprint
from .constants import Loaded, is_quantised, laid_out, make_constants, source_of

#: The error that a comparison allows where the user has asked for a variant, which may be quantised.
_LOSSY_TOLERANCE = 0.2
_MAX_CONFIG_BYTES = 2**20


@dataclass(frozen=True)
class ForeignPackage:
    """Another tool's package, fitted to one block and one size. It stands where a package of ours would."""

    name: str
    run: Callable[[list[Tensor]], Sequence[Tensor]]
    #: The error that a comparison allows, if that is more than rounding.
    tolerance: float | None
    backend_name = "spaces"
    shape_guards = ShapeGuards([], [])
    recipes = tuple[Recipe, ...]()


def package_names(kind: str, path: str, variant: str, listing: Iterable[str]) -> list[str]:
    """Return the files that may hold the package of a module, where the path "" is the whole model.

    The best comes first, and they need not exist. `kind` is the module's class name. With a variant, `path` is ignored.
    `listing` serves only to find a whole model's lone `.pt2` at the top level.
    """
    if variant:
        return [f"{kind}.{variant}/package.pt2"]
    if path:
        parent, _, last = path.rpartition(".")
        places = [path, parent] if last.isdecimal() else [path]
        return [f"{kind}/package.pt2", *[f"package/submodules/{place}/package.pt2" for place in places]]
    alone = [name for name in listing if name.endswith(".pt2") and "/" not in name]
    names = [f"{kind}/package.pt2", "package/root/package.pt2"]
    if len(alone) == 1:
        names += alone
    return names


def foreign_file(repository: Repository, adapter: Adapter, poll: Poll) -> str | None:
    """Return the name of the repository's file that holds a block's package, or None if it has none."""
    listing = repository.listing(poll)
    names = package_names(adapter.kind, adapter.path, repository.variant(poll), listing)
    return next((name for name in names if name in listing), None)


class ForeignFinder:
    """Fits a package of one repository to one block."""

    def __init__(
        self,
        repository: Repository,
        adapter: Adapter,
        memory: HostMemory,
        evidence: Evidence,
        builder: Builder,
        poll: Poll,
    ) -> None:
        self._repository = repository
        self._adapter = adapter
        self._memory = memory
        self._evidence = evidence
        self._builder = builder
        self._poll = poll

    def package(
        self, name: str, block: Block, call: Call, trace: Trace, generation: Callable[[], int]
    ) -> ForeignPackage:
        """Fetch the package `name`, try it in a worker, load it, and fit it to this block and call.

        Raise BuildError if it doesn't fit. Quantised constants are reused while `generation()` stays the same. They are
        kept only for a resident block, and if its device has room. Asking for any variant allows quantised weights, and
        a looser comparison.
        """
        repository, adapter = self._repository, self._adapter
        if any(site.kind != "kernel" for site in trace.call_outs):
            raise BuildError("its package has no place for the patch that this block carries")
        if toolchain.is_windows():  # `spaces` runs only on Linux, so spare the download
            raise BuildError(f"its package {LINUX_ONLY}")
        kernels = repository.once("kernels", self._kernels)
        file = repository.fetch(name, pt2.MAX_BYTES, self._poll)
        blueprint, sha256 = repository.once(f"blueprint of {name}", lambda: (read_blueprint(file), file_hash(file)))
        device = call.device.type
        if blueprint.device != device:
            raise BuildError(f"its package needs the device {blueprint.device}, and the model runs on {device}")
        if is_quantised(blueprint) and not repository.asked_variant:
            raise BuildError(
                "its package has 8-bit weights, which change the picture. To accept that, set the variant to lossy"
            )
        names = block.weight_names()
        blanks = [torch.empty(weight.shape, dtype=weight.dtype, device="meta") for weight in block.weights]
        make_constants(blueprint, adapter.weights(dict(zip(names, blanks, strict=True))))  # raises if they don't fit

        def pieces(tensors: Sequence[Tensor]) -> Iterator[tuple[list[Tensor], Callable[[Any], Any]]]:
            """Yield the inputs of each package call that a block call takes, and a function to convert its result."""
            args, kwargs = unflatten(call.spec, tensors, {})
            sizes = [slot.sizes for slot in blueprint.inputs]
            for arguments, back in adapter.calls(args, kwargs, blueprint.keywords, sizes):
                yield _inputs(blueprint, adapter, arguments), back

        self._try_in_worker(file, sha256, next(pieces(call.tensors))[0], kernels)
        loaded = repository.once(("foreign", sha256, call.device), lambda: _load(file, call.device, kernels))
        kept: dict[int, dict[str, Tensor]] = {}

        def run(inputs: list[Tensor]) -> Sequence[Tensor]:
            """Run the package on the program's inputs, weights last, and return the program's outputs."""
            tensors, weights = inputs[: -len(names) or None], inputs[len(inputs) - len(names) :]
            constants = kept.get(generation())
            if constants is None:
                kept.clear()
                constants = make_constants(blueprint, adapter.weights(dict(zip(names, weights, strict=True))))
                size = sum(weight.nbytes for weight in weights)
                if block.is_resident and is_quantised(blueprint) and self._memory.has_room(size, call.device):
                    kept[generation()] = constants
            rebuild = pytree.treespec_loads(blueprint.result).unflatten
            results = [back(rebuild(loaded.run(constants, given))) for given, back in pieces(tensors)]
            whole = results[0] if len(results) == 1 else pytree.tree_map(lambda *parts: torch.cat(parts), *results)
            return _as_program_outputs(trace, tensors, whole)

        is_lossy = bool(repository.asked_variant)
        identity = [sha256, is_lossy, [tensor.shape for tensor in call.tensors], self._unbound(blueprint, block)]
        return ForeignPackage(digest(identity), run, _LOSSY_TOLERANCE if is_lossy else None)

    def _unbound(self, blueprint: Blueprint, block: Block) -> list[float]:
        """Return a checksum of each weight that the package doesn't take.

        It may have them built in, so new ones must be compared.
        """
        bound = {source_of(name) for name in blueprint.constants}
        with ExitStack() as stack:
            stack.callback(block.rewind_point())
            weights = self._adapter.weights(dict(zip(block.weight_names(), block.current_weights(stack), strict=True)))
            return [float(weight.flatten().cumsum(0).sum()) for name, weight in weights.items() if name not in bound]

    def _kernels(self) -> list[dict[str, str]]:
        """Return the arguments of `kernels.get_kernel` for each kernel that the repository's config names.

        They are more native code, which needs trust of its own. Raise BuildError without it, or if the config is
        damaged.
        """
        variant = self._repository.variant(self._poll)
        name = f"config.{variant}.json" if variant else "config.json"
        if name not in self._repository.listing(self._poll):
            return []
        kernels = []
        try:
            config = json.loads(self._repository.fetch(name, _MAX_CONFIG_BYTES, self._poll).read_bytes())
            for entry in config.get("kernels") or []:
                address = parse_address(entry["repo_id"], entry.get("revision") or "")
                require_trust(address)
                kernels.append({key: entry[key] for key in ("repo_id", "revision", "version") if key in entry})
        except UserError as error:
            raise BuildError(f"its packages need a kernel. {str(error).rstrip('.')}") from error
        except MALFORMED as error:
            raise BuildError(f"its {name} is damaged ({summary(error)})") from error
        return kernels

    def _try_in_worker(self, file: Path, sha256: str, inputs: list[Tensor], kernels: list[dict[str, str]]) -> None:
        """Raise BuildError unless the package runs in a worker on inputs like these. A success is stored.

        Only their dtypes, sizes, strides and device count, since the trial runs on zeros. A success lasts on the disk,
        and a failure is remembered by the repository.
        """
        layouts = [(dtype_name(tensor.dtype), list(tensor.shape), tensor.stride()) for tensor in inputs]
        device = inputs[0].device
        here = device_for(device).description
        key = digest([sha256, layouts, here])

        def trial() -> None:
            """Have a worker run the package, unless one has done so before."""
            if self._evidence.read(TRIAL, key):
                return
            job = {"task": "trial", "device": str(device), "file": str(file), "layouts": layouts, "kernels": kernels}
            try:
                self._builder.ask(job, self._poll)
            except BuildError as error:
                outcome = "crashed" if isinstance(error, TransientBuildError) else f"failed ({error.complaint})"
                raise BuildError(
                    f"a trial of its package {outcome}. It may be for other sizes, or for another machine "
                    f"than this one, which has torch {here['torch']} and {here.get('gpu', 'no GPU')}"
                ) from error
            self._evidence.keep(TRIAL, key, {})

        self._repository.once(key, trial)


def trial(device: str, file: str, layouts: list[Any], kernels: list[dict[str, str]]) -> dict[str, Any]:
    """Load a package and run it on zeros. `layouts` has each input's dtype, sizes and strides.

    This runs in the worker, which has the package's own input checks turned on. Return {}, since a failure raises or
    crashes.
    """

    def zeros(dtype: str, sizes: Any, strides: Any) -> Tensor:
        return torch.empty_strided(list(sizes), list(strides), dtype=getattr(torch, dtype), device=device).zero_()

    slots = read_blueprint(Path(file)).constants
    constants = {name: zeros(slot.dtype, slot.sizes.values(), slot.strides.values()) for name, slot in slots.items()}
    for output in _load(Path(file), torch.device(device), kernels).run(constants, [zeros(*each) for each in layouts]):
        output.cpu()  # a GPU reports a fault only now
    return {}


def _load(file: Path, device: torch.device, kernels: list[dict[str, str]]) -> Loaded:
    """Load a package after the kernels that it needs. Any failure but a lack of memory becomes a BuildError.

    The `kernels` package may download them. Their trust is not checked here.
    """
    try:
        for kernel in kernels:
            importlib.import_module("kernels").get_kernel(**kernel)
        return Loaded(file, device)
    except ModuleNotFoundError as error:
        raise BuildError(f"its package needs the Python package {error.name}. Install it with pip") from error
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise BuildError(f"its package did not load ({summary(error)})") from error


def _inputs(blueprint: Blueprint, adapter: Adapter, arguments: dict[str, Any]) -> list[Tensor]:
    """Return the arguments' tensors in the package's order and layout. Raise BuildError if they don't fit.

    The adapter's optional masks are included if the package has room for them. If the adapter casts, floating-point
    tensors are converted to the package's dtypes.
    """
    names = [*list(arguments)[: blueprint.positional], *blueprint.keywords]
    for left_out in ((), adapter.optional):
        tensors = tensors_in(pytree.tree_leaves([arguments.get(name) for name in names if name not in left_out]))
        if len(tensors) == len(blueprint.inputs):
            break
    else:
        raise BuildError(f"its package takes other arguments than this block has ({', '.join(names)})")
    for i, (tensor, slot) in enumerate(zip(tensors, blueprint.inputs, strict=True)):
        if tensor.is_floating_point() and adapter.casts and slot.dtype.startswith(("float", "bfloat")):
            tensor = tensor.to(getattr(torch, slot.dtype))
        sizes = [slot.sizes.get(axis, size) for axis, size in enumerate(tensor.shape)]
        has_axes = max(slot.sizes, default=-1) < tensor.ndim
        if (slot.dtype, sizes) != (dtype_name(tensor.dtype), list(tensor.shape)) or not has_axes:
            found = f"{dtype_name(tensor.dtype)} {list(tensor.shape)}"
            raise BuildError(f"its package needs an input of {slot.dtype} {sizes}, and this call has {found}")
        tensors[i] = laid_out(tensor, slot)
    return tensors


def _as_program_outputs(trace: Trace, inputs: Sequence[Tensor], result: Any) -> list[Tensor]:
    """List a result's tensors as the traced program would: its outputs, then the inputs that it writes.

    A written input that the result doesn't hold is taken from `inputs` as it is.
    """
    tensors: list[Tensor] = []
    numbers = _tensor_numbers(flatten(result, tensors, literal))
    found = dict(zip(_tensor_numbers(trace.result), [tensors[n] for n in numbers], strict=True))
    outputs = [found[len(inputs) + index] for index in range(len(trace.program.outputs))]
    return outputs + [found.get(index, inputs[index]) for index in trace.program.written]


def _tensor_numbers(spec: Spec) -> list[int]:
    """Return the index of each tensor that a spec refers to, in order."""
    if not isinstance(spec, list | tuple) or not spec:
        return []
    if spec[0] == "tensor":
        return [spec[1]]
    return [number for item in spec[1:] for number in _tensor_numbers(item)]
