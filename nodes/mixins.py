"""ComfyUI offers no wrappers around VAEs and ControlNets, so a copy of one gets a subclass."""

import functools
from collections.abc import Sequence
from typing import Any

from ..compilers.settings import Settings


class Mixin:
    quickstep_settings: Settings
    quickstep_node_ids: Sequence[str]

    @classmethod
    def added_to(cls, copy: Any, settings: Settings, node_ids: Sequence[str]) -> Any:
        if not isinstance(copy, cls):
            copy.__class__ = _subclass(cls, type(copy))  # type: ignore[arg-type]
        copy.quickstep_settings, copy.quickstep_node_ids = settings, node_ids
        return copy


@functools.cache
def _subclass(mixin: type, base: type) -> type:
    return type(base.__name__, (mixin, base), {})
