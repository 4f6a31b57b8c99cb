"""What a run remembers about each place in the model that has a block."""

from dataclasses import dataclass, field
from operator import is_
from typing import Any

from torch import nn

from ..blocks.arguments import Call
from ..blocks.block import Block
from ..blocks.routing import Router
from ..blocks.values import is_fixed
from ..support.reasons import Reason
from .catalogue import Match
from .outcomes import Compiled, Outcome, Preparing
from .plan import Plan

_MAX_KINDS_OF_CALL = 64
#: One for each prompt.
_CALLS_IN_A_STEP = 2


@dataclass
class Decision:
    """The outcome for one kind of call, once it is known. It stands while the match's guards hold."""

    outcome: Outcome | None = None
    match: Match | None = None
    #: The tokens or pixels of such a call.
    positions: int = 0
    #: The names and values of the last options that held, unless one of them can change within.
    _options: tuple[Any, ...] = ()
    _is_over: bool = False

    def stands(self, options: dict[str, Any]) -> bool:
        """Say whether the decision still holds for a call with these options. A Preparing one ends with its wait.

        Once ended, it is marked so for good. Any other decision without a match always stands.
        """
        if isinstance(self.outcome, Preparing) and (self._is_over or self.outcome.is_over()):
            self._is_over = True
            return False
        return self.match is None or (self.match.watch.unchanged() and self._options_hold(self.match, options))

    def _options_hold(self, match: Match, options: dict[str, Any]) -> bool:
        """Say whether the trace's guards on the options hold. The very objects that held last time need no test."""
        entries = (*options, *options.values())
        if entries and len(entries) == len(self._options) and all(map(is_, entries, self._options)):
            return True
        holds = match.trace.guards.options_hold(options)
        if holds and all(map(is_fixed, entries)):
            self._options = entries
        return holds


@dataclass
class Site:
    """One place in the model that has a block or a piece of one, with the run's decisions for its calls."""

    path: str
    label: str
    #: The number of elements in its matrix weights, or 0 for a piece of another block.
    size: int = 0
    block: Block | None = None
    #: Found when the block is first split.
    pieces: list[Router] | None = None
    _decisions: dict[Any, list[Decision]] = field(default_factory=dict)
    _programs: dict[Any, set[str]] = field(default_factory=dict)
    #: The reason of each call that was split before any ran whole. None once one has.
    _first_splits: list[Reason] | None = field(default_factory=list)

    def note_split(self, reason: Reason) -> Reason:
        """Note a split call for `end_of_passing_split`, and return its reason unchanged."""
        if self._first_splits is not None and len(self._first_splits) <= _CALLS_IN_A_STEP:
            self._first_splits.append(reason)
        return reason

    def end_of_passing_split(self) -> Reason | None:
        """Note a call that ran whole, and return the reason of a split before it that lasted one step, or else None.

        One step is two calls at most, and only the site's first whole call can return a reason. Such a split happens
        while a cache is filled, for example.
        """
        splits, self._first_splits = self._first_splits, None
        return splits[0] if splits and len(splits) <= _CALLS_IN_A_STEP else None

    def keeps_changing(self, call: Call, program: str, most: int) -> bool:
        """Count a program for this kind of call, and say whether it is one more than the `most` allowed.

        `program` is its digest. One over the limit is not kept. Beyond 64 kinds of call, all counts start again.
        """
        if len(self._programs) > _MAX_KINDS_OF_CALL:
            self._programs.clear()
        known = self._programs.setdefault(call.signature, set())
        if len(known) < most:
            known.add(program)
        return program not in known

    def current_decision(self, module: nn.Module, call: Call, options: dict[str, Any]) -> Decision | None:
        """Return the decision that stands for this call, or None if a new one is needed."""
        known = self._decisions.get(call.signature, []) if self.has_read(module, call) else []
        return next((decision for decision in known if decision.stands(options)), None)

    def has_read(self, module: nn.Module, call: Call) -> bool:
        """Say whether the decisions so far were made for this block as it is now.

        The call must have the block's dtype and device. Beyond 64 kinds of call it says False, so that they are
        cleared.
        """
        block = self.block
        if block is None or len(self._decisions) > _MAX_KINDS_OF_CALL:
            return False
        return block.module is module and (block.dtype, block.device) == (call.dtype, call.device) and block.unchanged()

    def clear(self) -> list[Plan]:
        """Forget the block, its weights, pieces and decisions. Return the plans of those that were Compiled."""
        known = self._decisions
        self.block = None
        self.pieces = None
        self._decisions = {}
        outcomes = [decision.outcome for decisions in known.values() for decision in decisions]
        return [outcome.plan for outcome in outcomes if isinstance(outcome, Compiled)]

    def new_decision(self, call: Call) -> Decision:
        """Add and return a decision without an outcome for this kind of call.

        Of that kind's earlier ones, those that have ended and all but the last 64 are dropped.
        """
        known = self._decisions.setdefault(call.signature, [])
        lasting = [decision for decision in known[-_MAX_KINDS_OF_CALL:] if not decision._is_over]
        known[:] = [*lasting, Decision(positions=call.positions)]
        return known[-1]
