"""Race blocks and CUDA graphs when that is due, and say which of them a run goes without."""

import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from ..blocks.arguments import Call
from ..blocks.host import Host
from ..cache.evidence import SHORTAGE, Evidence
from ..devices import device_for
from ..settings import Settings
from ..support.errors import NoGraph, is_out_of_memory
from ..support.reasons import Code, Reason
from ..support.turns import Entrants
from .plan import Plan
from .race import Estimate, Races, Standing, race
from .report import Report
from .trial import Trial
from .verifier import Compared

_COMPILED, _EAGER = "compiled", "eager"
_GRAPH, _LAUNCHES = "graph", "launches"
#: The rankings from which new races start.
_BLOCK_RANKING = (_COMPILED, _EAGER)
_GRAPH_RANKING = (_GRAPH, _LAUNCHES)
_SLOWER = Reason(Code.SLOWER, "it was slower compiled at this size in three runs. It is tried again now and then")


class Verdict(NamedTuple):
    """What the races say about one plan in this run."""

    #: None means that it has not been timed.
    estimate: Estimate | None = None
    #: Why the eager block runs instead, if it does.
    dropped: Reason | None = None


class Referee:
    """Races one run's plans against their eager blocks, and its CUDA graphs against plain launches.

    Only the backend `auto` drops what is slower.
    """

    def __init__(self, host: Host, settings: Settings, evidence: Evidence, races: Races, report: Report) -> None:
        self._host = host
        self._settings = settings
        self._evidence = evidence
        self._races = races
        self._report = report
        self._verdicts: weakref.WeakKeyDictionary[Plan, Verdict] = weakref.WeakKeyDictionary()
        self._graph_estimates: dict[Hashable, Estimate | None] = {}

    def new_run(self) -> None:
        """Forget the last run's verdicts and estimates."""
        self._races.new_run()
        self._verdicts.clear()
        self._graph_estimates.clear()

    def verdict(self, plan: Plan) -> Verdict:
        """Return what `judge` has found for a plan in this run, or an empty verdict if it has not been judged."""
        return self._verdicts.get(plan) or Verdict()

    def judge(self, plan: Plan, call: Call, verify: Callable[[Plan, Call], Compared]) -> tuple[Verdict, Compared]:
        """Decide whether a call runs compiled. Return the verdict, and what has been computed on the way.

        The call goes through `verify` unless its plan is dropped and no race is due. A race starts from those times. A
        plan's first verdict holds for the rest of the run. Errors of `verify` pass through.
        """
        if (verdict := self._verdicts.get(plan)) is not None:
            return verdict, (Compared() if verdict.dropped else verify(plan, call))
        key = self._block_key(plan, call)
        is_due = self._races.enter(key, _COMPILED) and not self._evidence.get(SHORTAGE, key)
        verdict = self._verdict_from(self._races.standing(key), plan, call)
        compared = verify(plan, call) if is_due or not verdict.dropped else Compared()
        if is_due:
            self._race_block(key, plan, call, compared)
            verdict = self._verdict_from(self._races.standing(key), plan, call)
        self._verdicts[plan] = verdict
        return verdict, compared

    def replay(
        self, name: Hashable, plans: Sequence[Plan], call: Call, replay: Callable[[], Any], launch: Callable[[], Any]
    ) -> tuple[Any, Estimate | None]:
        """Return the result of `replay`, and its estimate, which is None if it has never been raced.

        If a race is due, `replay` and `launch` both run several times more. Otherwise, under the backend `auto`, raise
        NoGraph if earlier races rank `launch` first. `name` identifies the graph within the run.
        """
        if name in self._graph_estimates:
            return replay(), self._graph_estimates[name]
        key = _graph_key(plans, call)
        is_due = self._races.enter(key, _GRAPH) and not self._evidence.get(SHORTAGE, key)
        if not is_due and self._drops(self._races.standing(key), _GRAPH):
            raise NoGraph("it was slower than launching its kernels one by one")
        result = replay()
        device = device_for(call.device)
        started = time.perf_counter()
        if is_due:
            entrants = {_LAUNCHES: lambda: device.timed(launch)[1], _GRAPH: lambda: device.timed(replay)[1]}
            self._race(key, entrants, _GRAPH_RANKING, call, is_warm=True)
            self._report.add_overhead("race", time.perf_counter() - started)
        standing = self._races.standing(key)
        estimate = None if standing is None else standing.estimate(_GRAPH, _LAUNCHES, call.numel)
        self._graph_estimates[name] = estimate
        return result, estimate

    def _block_key(self, plan: Plan, call: Call) -> str:
        """Return the key of a block's race, which sizes within a factor of two share.

        A single pass could not earn back a race at each new size, so it takes that of a size up to eight times away.
        """
        subject = ("block", plan.identity, plan.weights.is_fully_prepacked, plan.block.is_resident)
        size = call.numel.bit_length()
        offsets = (0, 1, -1, 2, -2) if self._host.blocks.makes_one_pass else (0,)
        keys = [Races.key(call.device, *subject, size + offset) for offset in offsets]
        return next((key for key in keys if self._races.standing(key)), keys[0])

    def _race_block(self, key: str, plan: Plan, call: Call, compared: Compared) -> None:
        """Race a plan against its eager block. Its last outputs are left in `compared`, where they may serve."""
        trial = Trial(plan, call, self._host)
        started = time.perf_counter()
        # In a step, a block's uploads run beside the block before. So each side is timed right after a call of its own.
        has_uploads = device_for(call.device).is_gpu and not plan.block.is_resident
        # The compiled run whose outputs serve the live call is no overhead. The comparison's becomes overhead here.
        reused_seconds = 0.0
        if compared.seconds and compared.outputs is not None:
            _, reused_seconds = compared.seconds
        discarded_seconds = reused_seconds

        def eager() -> float:
            """Time the eager block once."""
            compared.outputs = None  # to leave the eager block its memory
            if has_uploads:
                trial.eager(trial.copied_inputs(), trial.copied_options())
            return trial.timed_eager(trial.copied_inputs(), trial.copied_options())[1]

        def compiled() -> float:
            """Time the plan once, and keep its outputs if the live call can use them."""
            nonlocal reused_seconds
            if has_uploads:
                trial.launch()
            outputs, seconds = trial.compiled()
            compared.outputs = outputs if trial.is_as_live else None
            reused_seconds = seconds if trial.is_as_live else 0.0
            return seconds

        known = None
        if compared.seconds is not None and not has_uploads:
            eager_seconds, compiled_seconds = compared.seconds
            known = {_EAGER: eager_seconds, _COMPILED: compiled_seconds}
        self._race(key, {_EAGER: eager, _COMPILED: compiled}, _BLOCK_RANKING, call, first_round=known)
        self._report.add_overhead("race", time.perf_counter() - started + discarded_seconds - reused_seconds)

    def _race(self, key: str, entrants: Entrants, first_ranking: Sequence[str], call: Call, **how: Any) -> None:
        """Run a race and record it. One that doesn't fit in memory is left out until a restart.

        `how` is passed on to `race`.
        """
        standing = self._races.standing(key)
        try:
            with self._host.memory.extra_work(call.device):
                times = race(entrants, self._host.user.poll, standing.ranking if standing else first_ranking, **how)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._evidence.keep(SHORTAGE, key, True)
        else:
            self._races.record(key, times, call.numel, first_ranking)

    def _verdict_from(self, standing: Standing | None, plan: Plan, call: Call) -> Verdict:
        """Return the verdict that a standing implies for this call, and list its timing in the status."""
        if standing is None:
            return Verdict()
        estimate = standing.estimate(_COMPILED, _EAGER, call.numel)
        if estimate.ratio is not None:
            title = f"{self._host.blocks.kind(plan.block.module)} {'×'.join(map(str, call.tensors[0].shape))}"
            self._report.show_timing(title, estimate.seconds * estimate.ratio, estimate.seconds)
        is_dropped = self._drops(standing, _COMPILED) and not self._wins_with_its_graph(estimate, plan, call)
        return Verdict(estimate, _SLOWER if is_dropped else None)

    def _wins_with_its_graph(self, estimate: Estimate, plan: Plan, call: Call) -> bool:
        """Say whether a block's own CUDA graph, which the eager block would not get, makes up for its loss.

        It is False with graphs off, or while either race has no ratio.
        """
        standing = self._races.standing(_graph_key([plan], call)) if self._settings.cuda_graph else None
        graph_ratio = standing and standing.estimate(_GRAPH, _LAUNCHES, call.numel).ratio
        return (estimate.ratio or 0.0) * (graph_ratio or 0.0) >= 1

    def _drops(self, standing: Standing | None, entrant: str) -> bool:
        """Say whether an entrant is passed over: the backend is `auto`, and another ranks first."""
        return self._settings.backend == "auto" and standing is not None and standing.ranking[0] != entrant


def _graph_key(plans: Sequence[Plan], call: Call) -> str:
    """Return the key of the race of a CUDA graph that holds these plans. Sizes within a factor of two share it."""
    return Races.key(call.device, "graph", [plan.identity for plan in plans], call.numel.bit_length())
