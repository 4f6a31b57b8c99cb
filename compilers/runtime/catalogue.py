"""The traces, packages and evidence that this process knows, in memory or in the cache folder."""

import functools
import sys
import threading
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..blocks.arguments import Call, Spec, dtype_name, without_values
from ..blocks.block import Block
from ..blocks.callouts import CallOut
from ..blocks.host import Host
from ..blocks.watch import Watch
from ..building.packages import Package, Packages
from ..cache.evidence import WRONG_AT_SIZE_ONE, Evidence
from ..cache.store import Store
from ..cache.upkeep import prune
from ..devices import device_for
from ..hub.publish import Publisher
from ..ir.sizes import FreeAxes, Shapes, mentions_axis
from ..support.digests import as_document, digest
from ..support.environment import cache_folder
from ..support.errors import Untraceable
from ..support.pace import TRACE_SECONDS, Pace
from ..support.reasons import Code
from ..support.torch_state import USUAL
from ..tracing.guards import SharedWatches
from ..tracing.trace import REVISION, Refusal, Trace, trace_call
from ..tracing.twin import Twin
from .status import STATUS
from .verifier import Covered

MAX_VARIANTS = 32
_MAX_OF_ONE_NAME = 512

_trace = STATUS.timing("export")(trace_call)


@dataclass(frozen=True)
class Match:
    """A trace, or a refusal, whose guards hold for a call."""

    trace: Trace | Refusal
    watch: Watch
    #: The sizes at which to pass the call's tensors.
    shapes: Shapes = ()
    #: The ways in which the call departs from what was traced. The block's own Python has asked about none.
    broken_assumptions: tuple[int, ...] = ()


class Catalogue:
    """The traces, packages and evidence of one cache folder, which all the process's runs share."""

    def __init__(self, folder: Path) -> None:
        self.store = Store(folder, STATUS)
        prune(self.store)
        self.evidence = Evidence(self.store)
        self.packages = Packages(self.store, self.evidence, after_build=Publisher(self.store).add)
        #: The packages that runs in the background have used, by their request and repositories.
        self.in_use: dict[Hashable, list[Package]] = {}
        self._traces: dict[str, list[Trace | Refusal]] = {}
        self._traced_here: Counter[str] = Counter()
        self._variants: dict[str, set[Hashable]] = {}
        self._opened: dict[Hashable, set[Spec]] = {}
        self.covered = Covered()
        self._lock = threading.RLock()

    def match(
        self, block: Block, call: Call, options: dict[str, Any], host: Host, watches: SharedWatches, pace: Pace
    ) -> Match | None:
        """Find the trace that fits the call best, or make one. None means that not even a new trace's guards hold.

        `options` are the host's view of the call's. Raise Untraceable if the block has too many variants already, and
        Postponed if the pace leaves the tracing for later. The match holds a Refusal if the block can't be traced. A
        new trace is stored in the cache folder.
        """
        shapes = [tuple(tensor.shape) for tensor in call.tensors]
        named = host.blocks.free_axes(block.module, call)
        kinds = [(tensor.ndim, dtype_name(tensor.dtype)) for tensor in call.tensors]
        # The choice of attention kernel depends on the GPU.
        device = device_for(call.device).description.get("gpu", call.device.type)
        process = [device, str(torch.get_default_dtype()), str(torch.__version__), sys.version_info[:2]]
        unknown = host.unknown_originals()
        if unknown or call.torch_state != USUAL:
            process += [unknown, call.torch_state]
        key = digest([block.key, call.spec, kinds, named, process])
        twin = functools.cache(lambda: Twin(block, [object() for _ in block.weights], CallOut()))

        def fit(trace: Trace | Refusal) -> Match | None:
            """Return the trace's match with this call, or None if the trace can't be used for it."""
            if isinstance(trace, Trace) and trace.revision != REVISION:
                return None
            if not trace.guards.options_hold(options):
                return None
            watch = trace.guards.watch(twin().roots, watches)
            match = None if watch is None else _match(trace, watch, shapes)
            if match is None or isinstance(trace, Refusal):
                return match
            is_distrusted = self.evidence.get(WRONG_AT_SIZE_ONE, (trace.digest, *match.broken_assumptions))
            return None if is_distrusted else match

        fits = map(fit, self._known(key))
        known = [match for match in fits if match is not None]
        if known:
            return min(known, key=lambda match: (isinstance(match.trace, Refusal), len(match.broken_assumptions)))

        variants = self._variants.setdefault(block.key, set())
        name = host.blocks.kind(block.module)
        self._require_room(variants, name)
        with pace.work(TRACE_SECONDS):
            # Try sizes of 1 raised to 2, then the call's own sizes, and last those with no axis free.
            free = named or _free_axes(block, call)
            trace = None
            grown = _example_shapes(shapes, named, self._known(key))
            if grown != shapes:
                trace = _trace(block, call, options, host, grown, free, pace)
            if not isinstance(trace, Trace) or fit(trace) is None:
                trace = _trace(block, call, options, host, shapes, free, pace)
            if isinstance(trace, Refusal):
                trace = _trace(block, call, options, host, shapes, [[] for _ in shapes], pace)
            self._traced_here[name] += 1
            self._remember(key, trace, variants)
        return fit(trace)

    def distrust(self, trace: Trace, broken_assumptions: tuple[int, ...]) -> None:
        """Stop using a trace for the calls that depart from it in this way."""
        self.evidence.keep(WRONG_AT_SIZE_ONE, (trace.digest, *broken_assumptions), True)

    def admit_object_values(self, kind: type, call: Call, most: int) -> bool:
        """Say whether the objects among a call's arguments may be opened up, and count this variant of them.

        Each value of a number within an object needs a trace. So after `most` variants, the object is sealed instead.
        """
        known = self._opened.setdefault((kind.__qualname__, without_values(call.spec)), set())
        if len(known) < most:
            known.add(call.spec)
        return call.spec in known

    def _require_room(self, variants: set[Hashable], name: str) -> None:
        """Raise Untraceable if the block has reached its limit of traces.

        A monkey patch can change a block's key itself, so its class has a limit too. `name` is that class, and the
        limits are 32 for a key and 512 for a class.
        """
        for count, most in ((len(variants), MAX_VARIANTS), (self._traced_here[name], _MAX_OF_ONE_NAME)):
            if count >= most:
                details = f"it keeps changing, and has reached the limit of {most} variants"
                raise Untraceable(details, Code.KEEPS_CHANGING)

    def _known(self, key: str) -> list[Trace | Refusal]:
        """Return the traces and refusals under a key. The cache folder is read if none is in memory."""
        with self._lock:
            if key not in self._traces:
                stored = self.store.documents("traces", key, Trace.read)
                if stored:
                    self._traces[key] = stored
            return list(self._traces.get(key, ()))

    def _remember(self, key: str, trace: Trace | Refusal, variants: set[Hashable]) -> None:
        """Keep a new trace or refusal, count its variant, and store a trace in the cache folder.

        Traces that differ only in the options that they passed on are one variant.
        """
        with self._lock:
            variants.add((key, trace.guards.state_digest, trace.digest if isinstance(trace, Trace) else trace.reason))
            self._traces.setdefault(key, []).append(trace)
        if isinstance(trace, Trace):
            self.store.add_document("traces", key, as_document(trace))


def _free_axes(block: Block, call: Call) -> FreeAxes:
    """Return the axes of each input whose sizes may vary in the trace.

    A width that is only ever divided, as that of a tensor of modulations is, would stay a symbol and slow all down. So
    last axes that fit the weights are fixed. Calls without objects go without, to keep their published programs.
    """
    widths = {weight.shape[-1] for weight in block.weights if len(weight.shape) == 2 and weight.shape[-1] > 1}
    if call.has_objects:
        widths &= {tensor.shape[-1] for tensor in call.tensors if tensor.ndim == 3}
    else:
        widths = set()

    def ends_in_width(tensor: torch.Tensor) -> bool:
        return tensor.ndim == 3 and tensor.is_floating_point() and any(tensor.shape[-1] % n == 0 for n in widths)

    return [list(range(tensor.ndim - 1 if ends_in_width(tensor) else tensor.ndim)) for tensor in call.tensors]


def _example_shapes(shapes: Shapes, named: FreeAxes | None, earlier: list[Trace | Refusal]) -> Shapes:
    """Return the shapes to trace with. Batch 1 becomes 2, because sizes 0 and 1 are specialised.

    Beside an input with a larger batch, one of batch 1 is a tensor that the whole batch shares, and stays at 1. The
    program depends on which inputs do. So a block that is traced again, as after an update of the host, follows its
    `earlier` trace in that, and keeps its packages. With `named` free axes, each of those that has size 1 becomes 2
    instead.
    """
    first = shapes[0] if shapes else ()
    batch = 2 if named or not first else max(2, first[0])
    examples = [trace.example for trace in earlier if isinstance(trace, Trace) and trace.example]
    batched = next((example for example in examples if example[0] and example[0][0] > 1), None)
    if named:
        free = named
    elif batched:
        free = [[] if list(sizes[:1]) == [1] else [0] for sizes in batched]
    else:
        has_batch_one = all(shape[0] < 2 for shape in shapes if shape)
        free = [[0] if has_batch_one else [] for _ in shapes]
    pairs = zip(shapes, free, strict=True)
    return [tuple(batch if n == 1 and axis in axes else n for axis, n in enumerate(shape)) for shape, axes in pairs]


def _match(trace: Trace | Refusal, watch: Watch, shapes: list[tuple[int, ...]]) -> Match | None:
    """Return how a trace whose guards hold can serve inputs of these shapes, or None if it can't.

    A refusal serves any shapes. The match's own shapes may differ: inputs of batch 1 can be spread over the batch.
    """
    if isinstance(trace, Refusal):
        return Match(trace, watch)
    if not trace.takes_same_branches(shapes):
        return None
    broken = trace.shape_guards.broken_assumptions(shapes)
    if broken is not None:
        # Along an axis of size 1, strides are not what the trace saw.
        return None if broken and trace.reads_strides else Match(trace, watch, shapes, tuple(broken))
    # Traced from batch 1, a tensor shared by the whole batch looked batched too. Spread it over the batch, unless the
    # block's Python may have asked about that.
    if trace.reads_strides or any(branch is True or mentions_axis(branch, 0) for branch in trace.branches):
        return None
    shared = [i for i, shape in enumerate(shapes) if shape[:1] == (1,) and i not in trace.program.written]
    first = shapes[0]
    spread = [(*first[:1], *shape[1:]) if i in shared else shape for i, shape in enumerate(shapes)]
    broken = trace.shape_guards.broken_assumptions(spread) if first else None
    if broken is None:
        return None
    # A spread input is a departure too. Its entry is negative, to differ from the shape guards' indices.
    return Match(trace, watch, spread, (*broken, *[-1 - index for index in shared]))


def shared_catalogue() -> Catalogue:
    """Return the process's catalogue for the cache folder. The first call for a folder also prunes it."""
    return _catalogue_for(cache_folder())


_catalogue_for = functools.cache(Catalogue)
