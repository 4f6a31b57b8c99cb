"""Measure a contender's error in single steps, along the reference run.

Two finished pictures mostly differ because a small change has led to another, equally good sample. So here the sampler
is given the reference's result after each step, and never drifts.
"""

import contextlib
import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import comfy.samplers
from torch import Tensor, nn

from ..boundary.net import wrap
from ..comfy.layers import format_name
from .outputs import distance


class ReferenceSteps:
    """The predictions of plain ComfyUI's run, and what that run showed of its models."""

    def __init__(self) -> None:
        self._predictions: list[Tensor] = []
        self._schedules: list[Tensor] = []
        #: The families and the weight formats of the models that have sampled.
        self.families: dict[str, None] = {}
        self.weight_formats: dict[str, None] = {}

    @property
    def count(self) -> int:
        """The number of sampling steps, summed over the workflow's samplers."""
        return sum(len(sigmas) - 1 for sigmas in self._schedules)

    def recording(self) -> contextlib.AbstractContextManager[None]:
        """Within this context, a copy of each prediction of a guider is kept in CPU memory."""

        def record(prediction: Tensor, guider: Any, options: dict[str, Any]) -> Tensor:
            """Keep a prediction, and describe the model at each sampler's first one."""
            self._predictions.append(prediction.to("cpu", copy=True))
            sigmas = options.get("transformer_options", {}).get("sample_sigmas")
            if sigmas is not None and not any(sigmas is known for known in self._schedules):
                self._schedules.append(sigmas)
                model = guider.model_patcher.model
                self.families[type(getattr(model, "model_config", model)).__name__] = None
                self.weight_formats[_weight_format(model)] = None
            return prediction

        return _after_each_prediction(record)

    @contextlib.contextmanager
    def following(self) -> Iterator[Callable[[], float | None]]:
        """Within this context, each prediction is measured and replaced. Yield a function that gives the mean error.

        That gives None unless there are recorded predictions, and each met one of its shape. Others pass unchanged.
        """
        errors, references = list[float](), iter(self._predictions)

        def follow(prediction: Tensor, guider: Any, options: dict[str, Any]) -> Tensor:
            """Note a prediction's error, and return the reference's in its place."""
            if (reference := next(references, None)) is None or reference.shape != prediction.shape:
                return prediction
            errors.append(distance(prediction.cpu(), reference))
            return reference.to(prediction, copy=True)

        with _after_each_prediction(follow):
            yield lambda: statistics.fmean(errors) if errors and len(errors) == len(self._predictions) else None


@contextlib.contextmanager
def _after_each_prediction(change: Callable[[Tensor, Any, dict[str, Any]], Tensor]) -> Iterator[None]:
    """Within this context, pass each guider's prediction through `change`, with the guider and its options.

    Only plain tensors are passed. Nothing is, if the guider's `__call__` can't be wrapped.
    """

    def call(plain: Callable[[], Any], guider: Any, /, *args: Any, **kwargs: Any) -> Any:
        prediction = plain()
        return change(prediction, guider, kwargs.get("model_options", {})) if type(prediction) is Tensor else prediction

    wrapped = wrap("Compare", comfy.samplers.CFGGuider, "__call__", call)
    try:
        yield
    finally:
        if wrapped is not None:
            wrapped.remove()


def _weight_format(model: nn.Module) -> str:
    """Name the format that most of a model's weights have."""
    counts = Counter[str]()
    for layer in model.modules():
        if isinstance(weight := getattr(layer, "weight", None), Tensor):
            counts[format_name(layer)] += weight.numel()
    return max(counts, key=counts.__getitem__, default="unknown")
