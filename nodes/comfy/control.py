"""A ControlNet whose network runs compiled.

ComfyUI offers no wrappers around one, so a copy gets methods of its own. Its class must stay as it is:
Advanced-ControlNet applies masks and keyframes only to the exact classes that it knows.
"""

from collections.abc import Sequence
from typing import Any

import comfy.controlnet

from ...compilers.settings import Settings
from ...compilers.support.status import STATUS
from .host import ComfyHost
from .run import Run

_METHODS = ("copy", "get_control", "pre_run", "cleanup")


def compiled_control(control: Any, settings: Settings, node_ids: Sequence[str]) -> Any:
    if isinstance(control, comfy.controlnet.ControlLora) or not hasattr(control, "control_model"):
        STATUS.note(f"A {type(control).__name__} gains nothing from compiling, so it is left as it is.")
        return control
    present = getattr(control.copy, "__self__", None)
    copy = present.own["copy"]() if isinstance(present, _Methods) else control.copy()
    copy.previous_controlnet = control.previous_controlnet  # `copy` drops it
    return _Methods(copy, settings, node_ids).control


class _Methods:
    def __init__(self, control: Any, settings: Settings, node_ids: Sequence[str]) -> None:
        self.control, self._settings, self._node_ids = control, settings, node_ids
        self.own = {name: getattr(control, name) for name in _METHODS}
        self._run: Run | None = None
        vars(control).update({name: getattr(self, name) for name in _METHODS})

    def copy(self) -> Any:
        return _Methods(self.own["copy"](), self._settings, self._node_ids).control

    def get_control(self, x_noisy: Any, *args: Any, **kwargs: Any) -> Any:
        if self._run is None:
            self._run = Run(self.control.control_model, ComfyHost(self._node_ids), self._settings)
            if self._settings.cuda_graph:
                self._run.memory.keep_addresses(getattr(self.control, "control_model_wrapped", None))
        with self._run.compiled(x_noisy.device):
            return self.own["get_control"](x_noisy, *args, **kwargs)

    def pre_run(self, *args: Any, **kwargs: Any) -> None:
        self._end_run()  # after an error or Cancel, ComfyUI skips the clean-up
        self.own["pre_run"](*args, **kwargs)

    def cleanup(self) -> None:
        self._end_run()
        self.own["cleanup"]()

    def _end_run(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.end()
