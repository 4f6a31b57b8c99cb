"""A ControlNet whose network runs compiled.

ComfyUI offers no wrappers around one, so a copy gets methods of its own. Its class must stay as it is:
Advanced-ControlNet applies masks and keyframes only to the exact classes that it knows.
"""

from collections.abc import Sequence
from typing import Any

import comfy.controlnet

from ...compilers.runtime.status import STATUS
from ...compilers.settings import Settings
from .host import ComfyUser
from .run import CompiledRun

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
        self._run = CompiledRun(settings, ComfyUser(node_ids))
        vars(control).update({name: getattr(self, name) for name in _METHODS})

    def copy(self) -> Any:
        return _Methods(self.own["copy"](), self._settings, self._node_ids).control

    def get_control(self, x_noisy: Any, *args: Any, **kwargs: Any) -> Any:
        patcher = getattr(self.control, "control_model_wrapped", None)
        with self._run.running(self.control.control_model, x_noisy.device, patcher):
            return self.own["get_control"](x_noisy, *args, **kwargs)

    def pre_run(self, *args: Any, **kwargs: Any) -> None:
        self._run.close()  # after an error or Cancel, ComfyUI skips the clean-up
        self.own["pre_run"](*args, **kwargs)

    def cleanup(self) -> None:
        self._run.close()
        self.own["cleanup"]()
