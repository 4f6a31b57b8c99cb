"""The one way to run a network compiled in ComfyUI: a diffusion model, a ControlNet, a VAE, or a pack's own."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import comfy.cli_args
import torch
from torch import nn

from ...compilers.blocks.host import Host
from ...compilers.devices.cuda import is_capturing
from ...compilers.runtime.catalogue import shared_catalogue
from ...compilers.runtime.report import Report
from ...compilers.runtime.session import FOREIGN_CAPTURE, Session
from ...compilers.runtime.status import STATUS
from ...compilers.settings import Settings
from ...compilers.support.choices import AS_CHOSEN
from ...compilers.support.containment import reason_for
from ..boundary.names import Feature, has, require
from ..jobs import running_job
from . import patched_weights
from .host import PASSES, ComfyBlocks, ComfyUser
from .kernels.chooser import Chooser
from .kernels.contest import Contest
from .memory import ComfyModelState, state_of_model
from .options import ComfyOptions
from .recorder import counting_pauses
from .substitutions import unknown_originals
from .unfollowed import unfollowed_functions
from .vram import ComfyMemory, may_page, waiting_for_stolen_pins
from .weights import ComfyWeights

#: Our wrappers, callbacks and attachments are kept under this.
KEY = "quickstep"
_is_suspended = threading.Event()


@contextmanager
def suspended() -> Iterator[None]:
    """Make our nodes do nothing within this context, in any thread.

    It can't be nested: the first to end ends all.
    """
    _is_suspended.set()
    try:
        yield
    finally:
        _is_suspended.clear()


class CompiledRun:
    """One run of one network. It starts with the first use of `running`, and holds the weights until `close`."""

    def __init__(self, settings: Settings, user: ComfyUser, blocks: ComfyBlocks | None = None) -> None:
        self._settings = settings
        self._weights = ComfyWeights()
        self._options = ComfyOptions()
        self._user = user
        self.job = running_job()
        self.host = Host(
            blocks=blocks or ComfyBlocks(),
            weights=self._weights,
            options=self._options,
            memory=ComfyMemory(),
            user=user,
            passes=PASSES,
            unfollowed=unfollowed_functions(),
            unknown_originals=unknown_originals,
        )
        self._session: Session | None = None
        self._report: Report | None = None
        self._memory: ComfyModelState | None = None
        self._patcher: Callable[[], Any] = lambda: None

    @contextmanager
    def running(self, network: nn.Module, device: torch.device, patcher: Any = None) -> Iterator[Session | None]:
        """Run the network's blocks compiled within this context, which yields the session.

        `patcher` is the one that loaded its weights, if any. It yields None, and does nothing, while we are `suspended`
        or someone else captures a CUDA graph. An error in starting is reported, and raised. Later uses share the first
        one's session until `close`.
        """
        if _is_suspended.is_set():
            yield None
            return
        memory = self._memory = state_of_model(network)
        if is_capturing():
            memory.is_captured_by_another = True
            self._user.network.pass_over(FOREIGN_CAPTURE)
            yield None
            return
        try:
            session = self._session or self._start(network, device, patcher, memory)
            memory.notice_hooks(patcher)
        except Exception as error:
            self._user.network.pass_over(reason_for(error), self._report)
            raise
        try:
            with counting_pauses(), patched_weights.patched_by(patcher), waiting_for_stolen_pins(), session.routing():
                yield session
        finally:
            memory.list_as_loaded(device)

    def _start(self, network: nn.Module, device: torch.device, patcher: Any, memory: ComfyModelState) -> Session:
        """Begin the run's report, and return its new session. Add a chooser of attention kernels if one is wanted."""
        report = self._report = self._report or self._user.network.begin(self._settings.background)
        if may_page(device):
            require(Feature.DYNAMIC_VRAM)
        self._weights.may_rearrange = lambda: not memory.is_captured_by_another
        session = self._session = Session(network, self.host, shared_catalogue(), memory, self._settings, report)
        if self._settings.attention != AS_CHOSEN and has(Feature.KERNELS):
            contest = Contest(self.host, session.races, report, session.pace, session.progress)
            self._options.chooser = Chooser(self._settings.attention, contest, network, patcher)
        memory.sessions.add(session)
        if patcher is not None:
            self._patcher = weakref.ref(patcher)
        if self._settings.cuda_graph:
            memory.keep_addresses(patcher)
        return session

    def close(self) -> None:
        """End the run, if it has started: put the weights back as they were, and finish its report."""
        session, self._session = self._session, None
        self._report = None
        if session is None or self._memory is None:
            return
        with ExitStack() as stack:  # each is tried, even if another fails
            stack.callback(self._memory.release_unless_listed)
            stack.callback(self._user.network.end, session.report)
            stack.callback(self._close_chooser)
            stack.callback(self._weights.restore_layouts)
            stack.callback(patched_weights.free_duplicates, self._patcher())
            session.close()

    def _close_chooser(self) -> None:
        """Take the chooser of attention kernels, if there is one, out of the options and close it."""
        chooser, self._options.chooser = self._options.chooser, None
        if chooser is not None:
            chooser.close()


def wants_graphs(is_ticked: bool) -> bool:
    """Say whether to use CUDA graphs. If they are asked for and ComfyUI's flag forbids them, tell the user."""
    if is_ticked and getattr(comfy.cli_args.args, "disable_cuda_graphs", False):
        STATUS.note("CUDA graphs are off, because ComfyUI was started with --disable-cuda-graphs.")
        return False
    return is_ticked
