"""Run one call of a block eagerly or compiled, and leave no sign of it. Comparisons and timings both do that."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from ..blocks.arguments import Call, unflatten
from ..blocks.host import Host
from ..blocks.routing import handled_by
from ..devices import device_for
from ..ir.sizes import Shapes
from ..support.strides import copy_with_strides
from .plan import Plan


class Trial:
    """One call of a block, which can be run eagerly or compiled without any effect on the live call.

    A patch must not run twice, so both sides of a trial go without the patches that the plan calls out to.
    """

    def __init__(self, plan: Plan, call: Call, host: Host, crop: Shapes | None = None) -> None:
        """Take the call's tensors as they are, or with `crop`, copies that are cut down to those sizes."""
        self.plan = plan
        self.call = call
        self._host = host
        self._shapes = crop or plan.shapes
        self._is_cropped = crop is not None
        self.tensors = list(map(_cropped, call.tensors, crop)) if crop else call.tensors
        #: Whether a compiled run of the trial gives just what the live call would.
        self.is_as_live = crop is None and not plan.has_patches

    def copied_inputs(self) -> list[Tensor]:
        """Return copies of the trial's tensors, with the same strides."""
        return list(map(copy_with_strides, self.tensors))

    def copied_options(self) -> dict[str, Any]:
        """Return the host's copy of the call's options, for one side of the trial."""
        return self._host.options.for_trial(self.call.options, self.plan.has_patches)

    def timed_eager(self, inputs: Sequence[Tensor], options: dict[str, Any]) -> tuple[Any, float]:
        """Return the result of `eager`, and the seconds that it took."""
        return device_for(self.call.device).timed(lambda: self.eager(inputs, options))

    def eager(self, inputs: Sequence[Tensor], options: dict[str, Any]) -> Any:
        """Run the block's own `forward`, with its own layers and weights. The caller passes copies."""
        module = self.plan.block.module
        args, kwargs = unflatten(self.call.spec, inputs, options)
        with self._unnoticed():
            return type(module).forward(module, *args, **kwargs)

    def compiled(self) -> tuple[Sequence[Tensor], float]:
        """Return the program's outputs and the written inputs' new values, and the seconds that they took.

        Prepacking the weights is not timed.
        """
        self.plan.weights.prepare()
        return device_for(self.call.device).timed(self.launch)

    def launch(self) -> Sequence[Tensor]:
        """Fetch the weights, run the package, and return what `Plan.execute` does, without waiting for a GPU."""
        plan = self.plan
        answer = plan.answer(self.tensors, self.copied_options())
        with self._unnoticed(), ExitStack() as stack:
            weights = plan.weights.for_any_size(stack) if self._is_cropped else plan.weights.current(stack)
            return plan.execute(self.tensors, weights, answer, self._shapes)

    @contextmanager
    def _unnoticed(self) -> Iterator[None]:
        """Bypass the routers within this context, and afterwards rewind the host's record of the weights' use.

        If there was something to rewind, `is_as_live` becomes False.
        """
        rewind = self.plan.block.rewind_point()
        try:
            with handled_by(None):
                yield
        finally:
            # After a rewind the live call must fetch the weights itself, or the next step would get their first use.
            if rewind():
                self.is_as_live = False


def _cropped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Copy the middle of a tensor, in its own memory format."""
    for axis, (size, wanted) in enumerate(zip(tensor.shape, shape, strict=True)):
        if wanted < size:
            tensor = tensor.narrow(axis, (size - wanted) // 2, wanted)
    return tensor.clone()
