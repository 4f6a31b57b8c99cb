"""Time a plan beside its eager block, to see whether it is worth using."""

from dataclasses import dataclass

import torch

from ..blocks.host import Host
from ..devices import device_for
from .trial import Trial

#: A difference below this ratio or these seconds can't be told from noise.
_SLOW_RATIO, _SLOW_FLOOR_SECONDS = 1.02, 0.0002
_MOST_ROUNDS, _LEAST_SECONDS = 5, 0.05


@dataclass(frozen=True)
class Timing:
    eager_seconds: float
    compiled_seconds: float
    #: The size of the first input when it was timed.
    sizes: str
    #: The numbers in all inputs then.
    amount: int

    @property
    def slowness(self) -> str | None:
        eager, compiled = self.eager_seconds, self.compiled_seconds
        if compiled > max(_SLOW_RATIO * eager, eager + _SLOW_FLOOR_SECONDS):
            return f"it was slower compiled at this size ({compiled * 1000:.1f} ms against {eager * 1000:.1f} ms)"
        return None


def time_both(trial: Trial, host: Host) -> Timing:
    """Time both sides in turns: while the compiled one looks slower, or the times are too short to trust.

    Attention kernels and uploads are part of the time.
    """
    call, device = trial.call, device_for(trial.call.device)

    def eager() -> float:
        inputs, options = trial.copied_inputs(), trial.copied_options()
        return device.timed(lambda: trial.eager(inputs, options))[1]

    def compiled() -> float:
        return device.timed(trial.compiled)[1]

    best, spent, sizes = {eager: torch.inf, compiled: torch.inf}, 0.0, "×".join(map(str, call.tensors[0].shape))
    for round_number in range(_MOST_ROUNDS):
        for side in best:
            host.user.poll()
            if round_number == 0 or device.is_card:  # in a step, launches and uploads run beside the block before
                side()
            best[side], spent = min(best[side], seconds := side()), spent + seconds
        timing = Timing(best[eager], best[compiled], sizes, call.amount)
        if spent > _LEAST_SECONDS and not timing.slowness:
            break
    return timing
