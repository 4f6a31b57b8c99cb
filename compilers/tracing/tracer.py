"""Run a function on fake tensors of symbolic size, and write down its operators as a Program.

Stage: recording the operators. Fed by `trace.py` with the example's shapes, and by torch's dispatcher with each
operator that the twin runs.

`torch.export` and `make_fx` patch `nn.Module` and set flags for the whole process while they trace,
which would disturb a second sampling thread and hide Cancel. A dispatch mode is local to its thread.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._library.custom_ops import OPDEFS
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode

from ..blocks.arguments import dtype_name
from ..ir.program import Operation, Program, View, is_random, tensors_in, values_in, written_by
from ..ir.sizes import Expr, FreeAxes, Symbols
from ..support.errors import Untraceable
from ..support.pace import Pace
from ..support.torch_state import disabled_attention
from ..support.watching import ONE_WATCHER
from .aliases import Aliases
from .python_monitor import unwatched

Examples = Sequence[tuple[Sequence[int], torch.dtype]]
_MAX_CONSTANT_ELEMENTS = 256
_is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]


class _Environment(ShapeEnv):
    """A ShapeEnv that doesn't simplify its facts again after each new one.

    Doing so is two thirds of the time to trace LTX-2. Without it, a fact may be stated twice among the shape guards.
    """

    _resimplify_floor_div_axioms: Any = property(lambda self: False, lambda self, value: None)


class Tracer(TorchDispatchMode):
    """A dispatch mode that makes fake `inputs` and `weights`, and records the operators that run on them."""

    def __init__(self, inputs: Examples, weights: Examples, device: torch.device, free: FreeAxes, pace: Pace) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._pace = pace
        self._environment = _Environment(duck_shape=False)
        # A kernel that is launched by address, unseen by the dispatcher, must fail before it starts.
        # Older releases of torch patch this setting for all threads.
        with ONE_WATCHER, torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
            self._fake_mode = FakeTensorMode(shape_env=self._environment)
        self._fake_mode.cache_enabled = False  # with symbolic sizes, an entry costs more to make than it ever saves
        with self._faking():
            sized = [(self._sizes(i, shape, free[i]), dtype) for i, (shape, dtype) in enumerate(inputs)]
            self._values = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in [*sized, *weights]]
        self.inputs = self._values[: len(inputs)]
        self.weights = self._values[len(inputs) :]
        self.symbols = Symbols(self.inputs)
        self._numbers = {id(tensor): number for number, tensor in enumerate(self._values)}
        self._steps: list[Operation] = []
        self._written: set[int] = set()
        self._imports: set[str] = set()
        self.aliases = Aliases(self.inputs)
        self._disabled_attention = disabled_attention()
        #: The test `size != 1`, for each size at which a 1 would give an operator's result another form.
        self._not_one: list[torch.SymBool] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record the operators that this thread runs within the context.

        New tensors are fake there. It also enters inference mode, and holds `ONE_WATCHER`.
        """
        with self._faking(), self:
            yield

    def program(self, outputs: Sequence[Tensor]) -> Program:
        """Return the recorded operators as a program with these outputs.

        Sizes are expressed only now, when all that is known about them has simplified them. Raise Untraceable at an
        output, an argument or a size that a program can't express.
        """
        shapes = [[self.symbols.expr(size) for size in tensor.shape] for tensor in self._values]
        inputs = [
            (dtype_name(tensor.dtype), [size if isinstance(size, int) else None for size in shape])
            for tensor, shape in zip(self.inputs + self.weights, shapes, strict=False)
        ]
        steps = list(map(self._encode_step, self._steps))
        numbers = [self._refer(tensor)["value"] for tensor in outputs]
        return Program(inputs, len(self.inputs), steps, numbers, sorted(self._written), sorted(self._imports), shapes)

    def conditions(self, branches: Sequence[torch.SymBool]) -> list[Expr]:
        """State the way that each of these tests went, and the sizes that operators took not to be 1.

        True stands for a test whose outcome followed from earlier guards, such as one between sizes found to be equal.
        The result has each condition once.
        """
        tests = [(self.symbols.expr(test), test.node.hint) for test in (*branches, *self._not_one)]
        stated: list[Expr] = []
        for expr, outcome in tests:
            if isinstance(expr, list):
                stated.append(expr if outcome else ["Not", expr])
            else:
                stated.append(True)
        return list({repr(expr): expr for expr in stated}.values())

    def views(self, outputs: Sequence[Tensor]) -> list[View]:
        """Return how to take each output again that is a view of an input, a weight or another output.

        A package returns new tensors, so it can't keep such views. Raise Untraceable if other outputs overlap.
        """
        sources = {id(tensor): place for place, tensor in enumerate([*self.inputs, *outputs, *self.weights])}
        makers = {number: step for step in self._steps for number in step.results}
        # An operator that writes gives its tensor a new number.
        firsts = {id(tensor): number for number, tensor in reversed(list(enumerate(self._values)))}
        views = []
        unrelated = []
        for place, output in enumerate(outputs, len(self.inputs)):
            tensor = output
            chain: list[Operation] = []
            # Go back through the operators that made views, until another tensor that the caller has is reached.
            while sources.get(id(tensor), place) == place:
                step = makers.get(firsts[id(tensor)])
                if step is None:
                    break
                viewed = next(values_in(step.args[:1]), None)
                if viewed is None or not _is_alias(tensor, self._values[viewed]):
                    break
                encoded = self._encode_step(step)
                picked = step.results.index(firsts[id(tensor)])
                chain.insert(0, encoded._replace(results=[picked]))
                tensor = self._values[viewed]
            if sources.get(id(tensor), place) == place:
                unrelated.append(output)
            else:
                views.append(View(place, sources[id(tensor)], chain))
        if any(_is_alias(a, b) and _overlap(a, b) for a, b in itertools.combinations(unrelated, 2)):
            raise Untraceable("two of its results share their memory")
        return sorted(views, key=lambda view: firsts[id(outputs[view.place - len(self.inputs)])])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not FakeTensor and hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # its class answers, with operators on the tensors that it wraps
        with unwatched():
            self._pace.checkpoint()
            return self._record(func, args, kwargs or {})

    def _record(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator on the fakes, record it if it writes or makes a tensor, and return its result.

        Raise Untraceable if a program can't repeat it. An idle dropout returns its input, unrecorded, and so does a
        cast with nothing to do.
        """
        name = str(operator)
        if name == "aten.dropout.default" and not is_random(operator, args, kwargs):
            return args[0]  # older releases of torch copy it, and ComfyUI leaves a ControlNet in training mode
        if name == "aten.lift_fresh.default" and not isinstance(args[0], FakeTensor):
            step = self._constant(args[0])
        else:
            step = (name, self._refer(args), {key: self._refer(value) for key, value in kwargs.items()})
        if "scaled_dot_product" in name and disabled_attention() != self._disabled_attention:
            raise Untraceable("it chooses among torch's attention kernels")
        if name.startswith(("aten.squeeze.", "aten.squeeze_.")):
            self._note_squeeze(args[0], args[1] if len(args) > 1 else kwargs.get("dim"))
        result = operator(*args, **kwargs)
        if name == "aten.slice.Tensor":  # as in `x[:2]`, which is shorter at a size of 1
            pairs = zip(args[0].shape, result.shape, strict=True)
            self._note_not_one([size for size, cut in pairs if self.symbols.expr(cut) == 2])
        self.aliases.note(operator, args, kwargs, result)
        is_writing = self._note_writes(operator, args, kwargs)
        if not is_writing and (not tensors_in(result) or (args and result is args[0])):
            return result  # a question about metadata, or a cast with nothing to do
        if is_random(operator, args, kwargs):
            raise Untraceable(f"it draws random numbers ({name})")
        if operator.namespace not in ("aten", "prims", "quickstep"):
            definition = OPDEFS.get(operator._schema.name)
            self._imports.add(operator.namespace if definition is None else definition._init_fn.__module__)
        first = len(self._values)
        for tensor in tensors_in(result):
            self._numbers[id(tensor)] = len(self._values)
            self._values.append(tensor)
        self._steps.append(Operation(*step, list(range(first, len(self._values)))))
        return result

    @contextmanager
    def _faking(self) -> Iterator[None]:
        """Make new tensors fake within the context, without recording anything."""
        # In inference mode, composite operators such as linear and attention arrive whole.
        with ONE_WATCHER, torch.inference_mode(), enable_python_dispatcher(), self._fake_mode:
            yield

    def _sizes(self, index: int, shape: Sequence[int], free: list[int]) -> list[Any]:
        """Return the shape of the input at `index`, with a new symbol for each free axis whose size is over 1."""

        def symbolic(axis: int, size: int) -> Any:
            source = ConstantSource(f"input{index}_{axis}")
            symbol = self._environment.create_symbol(size, source, DimDynamic.DYNAMIC)
            return self._environment.create_symintnode(symbol, hint=size, source=source)

        return [symbolic(axis, size) if size > 1 and axis in free else size for axis, size in enumerate(shape)]

    def _constant(self, tensor: Tensor) -> tuple[str, Any, Any]:
        """Return the op, args and kwargs that rebuild a tensor made from Python data.

        Raise Untraceable if it has over `_MAX_CONSTANT_ELEMENTS` elements.
        """
        if tensor.numel() > _MAX_CONSTANT_ELEMENTS:
            raise Untraceable("it builds a large tensor from Python data")
        with torch.utils._python_dispatch._disable_current_modes():
            return ("constant", [tensor.tolist()], {"dtype": tensor.dtype, "device": tensor.device})

    def _note_squeeze(self, tensor: Tensor, axes: Any) -> None:
        """Record that the symbolic sizes on a squeeze's axes are taken not to be 1. None means all axes."""
        if axes is None:
            axes = range(tensor.ndim)
        elif isinstance(axes, int):
            axes = [axes]
        self._note_not_one([tensor.shape[axis] for axis in axes if tensor.ndim])

    def _note_not_one(self, sizes: Sequence[Any]) -> None:
        """Record that the program holds only where the symbolic ones among these sizes are not 1."""
        tests = [size != 1 for size in sizes]
        self._not_one += [test for test in tests if isinstance(test, torch.SymBool)]

    def _note_writes(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        """Record the inputs that an operator writes into, and say whether it writes into any tensor.

        Raise Untraceable if it writes into a weight.
        """
        targets = written_by(operator, args, kwargs)
        for target in targets:
            if any(_is_alias(target, weight) for weight in self.weights):
                raise Untraceable("it changes its own weights while it runs")
            self._written.update(i for i, tensor in enumerate(self.inputs) if _is_alias(target, tensor))
        return bool(targets)

    def _refer(self, item: Any) -> Any:
        """Replace each tensor in an argument with `{"value": number}`. Raise Untraceable at an unknown tensor.

        Tuples become lists. Dicts are not looked into.
        """
        if isinstance(item, list | tuple):
            return [self._refer(member) for member in item]
        if not isinstance(item, Tensor):
            return item
        if id(item) not in self._numbers:
            raise Untraceable("it uses a tensor that is neither an argument nor one of its weights")
        return {"value": self._numbers[id(item)]}

    def _encode_step(self, step: Operation) -> Operation:
        """Return a recorded operation with its arguments in their JSON form."""
        name, args, kwargs, results = step
        return Operation(name, self._encode(args), {key: self._encode(value) for key, value in kwargs.items()}, results)

    def _encode(self, item: Any) -> Any:
        """Return the JSON form of an argument whose tensors `_refer` has replaced. Raise Untraceable if it has none.

        A device loses its index.
        """
        if isinstance(item, list):
            return [self._encode(member) for member in item]
        if isinstance(item, torch.SymInt | torch.SymFloat | torch.SymBool):
            expr = self.symbols.expr(item)
            return {"size": expr} if isinstance(expr, list) else expr
        if isinstance(item, torch.device):
            return {"device": item.type}
        if isinstance(item, torch.dtype | torch.layout | torch.memory_format):
            return {"torch": str(item).removeprefix("torch.")}
        if item is None or isinstance(item, bool | int | float | str | dict):
            return item
        raise Untraceable(f"it passes a {type(item).__name__} to an operator")


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Say whether two views of one tensor have a byte in common, at the example's sizes.

    It allocates a mark in host RAM for each byte of their storage.
    """

    def plain(sizes: Sequence[Any]) -> list[Any]:
        return [size.node.hint if isinstance(size, torch.SymInt) else size for size in sizes]

    def bytes_of(view: Tensor) -> Tensor:
        """Return the marks of a view's bytes. Two views may differ in dtype."""
        width = view.element_size()
        strides, (offset,) = plain(view.stride()), plain([view.storage_offset()])
        return marks.as_strided([*plain(view.shape), width], [*[width * n for n in strides], 1], width * offset)

    marks = torch.zeros(plain([a.untyped_storage().nbytes()]), dtype=torch.bool)
    first, second = bytes_of(a), bytes_of(b)
    first.fill_(True)
    return bool(second.any())
