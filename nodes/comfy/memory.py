"""Memory that Quickstep keeps for a model between runs, and its place in ComfyUI's memory management."""

import weakref
from functools import partial
from typing import Any

import comfy.model_management
import comfy.model_patcher
import comfy.patcher_extension
import torch

from ...compilers.runtime.model_state import ModelState
from ...compilers.runtime.session import Session
from ...compilers.support.machine import return_free_pages
from ..boundary.names import Feature, has
from ..boundary.net import entry_point
from .vram import move_small_weights


class ComfyModelState(ModelState):
    """What is kept for one network between runs, and given up when ComfyUI unloads its models."""

    def __init__(self) -> None:
        super().__init__()
        #: The patcher of the empty model, while that is listed as loaded.
        self._token: Any = None
        self._hooks: Any = None
        self._small_weights: dict[Any, torch.Tensor] = {}
        #: A run that was cancelled may never be ended, and would hold on to the copies.
        self.sessions: weakref.WeakSet[Session] = weakref.WeakSet()

    def notice_hooks(self, patcher: Any) -> None:
        """Have the prepacked weights verified again if the patcher's hooks or their strengths have changed.

        Scheduled LoRAs write into the weights between two calls of one run.
        """
        group = getattr(patcher, "current_hooks", None)
        hooks = None if group is None else [(id(hook), hook.strength) for hook in group.hooks]
        if hooks != self._hooks:
            self._hooks = hooks
            self.prepacked.verify_again(mid_run=True)

    def keep_addresses(self, patcher: Any) -> None:
        """Under dynamic VRAM, move the small weights to where they were in the last run, for its CUDA graphs."""
        if hasattr(patcher, "is_dynamic") and patcher.is_dynamic():
            move_small_weights(patcher, self._small_weights)

    def list_as_loaded(self, device: torch.device) -> None:
        """List an empty model among ComfyUI's loaded ones, and give the memory up when ComfyUI unloads it.

        A callback on the real model would not do: a clone without our node may be the one that is unloaded. Nothing is
        done if it is listed already, if nothing is kept, or if this ComfyUI lacks `Feature.UNLOADING`.
        """
        if self._token is not None or not (self or self._small_weights) or not has(Feature.UNLOADING):
            return
        token = comfy.model_patcher.ModelPatcher(QuickstepMemory(), device, device)
        token.add_callback(comfy.patcher_extension.CallbacksMP.ON_DETACH, partial(_on_detach, weakref.ref(self)))
        entry = comfy.model_management.LoadedModel(token)
        entry.real_model = weakref.ref(token.model)
        entry.model_finalizer = weakref.finalize(token.model, comfy.model_management.cleanup_models)
        entry.model_finalizer.atexit = False
        comfy.model_management.current_loaded_models.append(entry)
        self._token = token

    def release_unless_listed(self) -> None:
        """Give the memory up unless it is listed as loaded, since ComfyUI could not take it back otherwise."""
        if self._token is None and (self or self._small_weights):
            self.release()

    def release(self) -> None:
        """Give up all that is kept for the network, also by its open sessions, and stop listening for an unload."""
        super().release()
        self._small_weights.clear()
        for session in self.sessions:
            session.release_weights()
        return_free_pages()
        if self._token is not None:  # a patcher also detaches when it is collected, which could be in mid-step
            self._token.callbacks.clear()
        self._retired, self._token = self._token, None  # ComfyUI is still walking its list, so keep the entry alive


@entry_point("Unloading")
def _on_detach(memory: "weakref.ref[ComfyModelState]", *details: Any) -> None:
    """Give up a model's state, if it still exists, when ComfyUI unloads the empty model that stands for it."""
    if (alive := memory()) is not None:
        alive.release()


class QuickstepMemory(torch.nn.Module):
    """The empty model that stands for our memory. ComfyUI's log names a loaded model by its class."""


_memories: weakref.WeakKeyDictionary[Any, ComfyModelState] = weakref.WeakKeyDictionary()


def release_all() -> None:
    """Give up what is kept for every model. The next run of each makes it again.

    This also has ComfyUI empty torch's cache.
    """
    for memory in list(_memories.values()):
        memory.release()
    comfy.model_management.soft_empty_cache()


def state_of_model(network: torch.nn.Module) -> ComfyModelState:
    """Return what is kept for a network between runs, which is made at the first request."""
    if (memory := _memories.get(network)) is None:
        memory = _memories[network] = ComfyModelState()
    return memory
