"""Time Quickstep's own Python for an SD1.5 step, with blocks that do nothing, beside eager's Python."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch

from harness.host import import_comfyui, import_quickstep

import_quickstep()
import_comfyui("--cpu", "--use-pytorch-cross-attention")

from harness.families import FULL_SIZE, first_call, make_model
from quickstep.compilers.blocks.routing import Router, routed
from quickstep.compilers.runtime.catalogue import shared_catalogue
from quickstep.compilers.runtime.model_state import ModelState
from quickstep.compilers.runtime.session import Session
from quickstep.compilers.settings import Settings
from quickstep.compilers.support.turns import take_turns, timed
from quickstep.nodes.comfy.host import ComfyUser
from quickstep.nodes.comfy.run import CompiledRun

ROUNDS = 40


class IdlePackage:
    """A package that runs once, and from then on returns the same outputs."""

    def __init__(self, package: Any) -> None:
        self._package = package
        self._outputs: Any = None
        self.backend_name = package.backend_name

    def run(self, inputs: Any) -> Any:
        if self._outputs is None:
            self._outputs = self._package.run(inputs)
        return self._outputs


def time_in_operators(function: Callable[[], Any]) -> float:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return sum(event.cpu_time_total for event in profile.events() if event.cpu_parent is None) / 1e6


@torch.inference_mode()
def main() -> None:
    torch.set_num_threads(1)
    # All its blocks and layers, with next to nothing to compute.
    model = make_model(FULL_SIZE["SD1.5"].changed(model_channels=32))
    network = model.model.diffusion_model
    host, memory = CompiledRun(Settings(), ComfyUser(network)).host, ModelState()
    args, kwargs = first_call(model, size=(8, 8), tokens=2)
    step = functools.partial(network, *args, **kwargs)

    def new_session() -> Session:
        return Session(network, host, shared_catalogue(), memory, Settings("torchscript"))

    def ours(session: Session) -> None:
        with session.routing():
            step()

    ours(idle := new_session())
    ours(idle)  # the first step adds to the options, and so can have plans of its own
    assert idle.report.compiled_calls and not idle.report.eager_calls

    for plan in idle.plans:
        plan.package = IdlePackage(plan.package)
    results = {}

    def remembered(router: Router, args: Any, kwargs: dict[str, Any]) -> Any:
        return (
            results[router.module]
            if router.module in results
            else results.setdefault(router.module, router.plain(args, kwargs))
        )

    def between_blocks() -> float:
        with routed(map(Router, host.blocks.find(network).values()), remembered):
            return timed(step)

    def later_step() -> float:
        ours(working)  # as the step before it would have
        return timed(ours, working)

    working = new_session()
    entrants = {"eager": lambda: timed(step), "operators": lambda: time_in_operators(step)}
    times = take_turns(entrants | {"idle": lambda: timed(ours, idle), "between": between_blocks}, ROUNDS)
    times |= take_turns({"first": lambda: timed(lambda: ours(new_session())), "later": later_step}, ROUNDS // 4)
    assert not any(session.report.eager_calls for session in (idle, working)), "An eager block was timed."
    ms = {name: statistics.median(values) * 1000 for name, values in times.items()}
    overhead, python = ms["idle"] - ms["between"], ms["eager"] - ms["operators"]
    print(f"An eager step: {ms['eager']:.1f} ms, of which {python:.1f} ms are outside torch's operators.")
    print(f"Quickstep's own: {overhead:.1f} ms, or {overhead / ms['eager']:.0%} and {overhead / python:.0%} of those.")
    print(f"Once for each run: {ms['first'] - ms['later']:.0f} ms.")


if __name__ == "__main__":
    main()
