"""A ControlNet whose network runs compiled."""

from collections.abc import Sequence
from typing import Any

from ..compilers.settings import Settings
from ..compilers.status import STATUS
from .host import ComfyHost
from .mixins import Mixin
from .run import Run


def compiled_control(control: Any, settings: Settings, node_ids: Sequence[str]) -> Any:
    if not hasattr(control, "control_model") and not hasattr(control, "control_weights"):
        STATUS.note(f"A {type(control).__name__} has no network that runs at each step, so it is left as it is.")
        return control
    copy = control.copy()
    copy.previous_controlnet = control.previous_controlnet  # `copy` drops it
    return _Control.added_to(copy, settings, node_ids)


class _Control(Mixin):
    _run: Run | None = None

    def copy(self: Any) -> Any:
        return _Control.added_to(super().copy(), self.quickstep_settings, self.quickstep_node_ids)  # type: ignore[misc]

    def get_control(self: Any, x_noisy: Any, *args: Any, **kwargs: Any) -> Any:
        if self._run is None:
            self._run = Run(self.control_model, ComfyHost(self.quickstep_node_ids), self.quickstep_settings)
        with self._run.compiled(x_noisy.device):
            return super().get_control(x_noisy, *args, **kwargs)  # type: ignore[misc]

    def pre_run(self, *args: Any, **kwargs: Any) -> None:
        self._end_run()  # in case the last run never reached its clean-up
        super().pre_run(*args, **kwargs)  # type: ignore[misc]

    def cleanup(self) -> None:
        self._end_run()
        super().cleanup()  # type: ignore[misc]

    def _end_run(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.end()
