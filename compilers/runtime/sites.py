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
        if isinstance(self.outcome, Preparing) and (self._is_over or self.outcome.is_over()):
            self._is_over = True
            return False
        return self.match is None or (self.match.watch.unchanged() and self._options_hold(self.match, options))

    def _options_hold(self, match: Match, options: dict[str, Any]) -> bool:
        entries = (*options, *options.values())
        if entries and len(entries) == len(self._options) and all(map(is_, entries, self._options)):
            return True
        if (holds := match.trace.guards.options_hold(options)) and all(map(is_fixed, entries)):
            self._options = entries
        return holds


@dataclass
class Site:
    path: str
    label: str
    #: The number of its matrix weights, or 0 for a piece of another block.
    size: int = 0
    block: Block | None = None
    #: Found when the block is first split.
    pieces: list[Router] | None = None
    _decisions: dict[Any, list[Decision]] = field(default_factory=dict)
    _programs: dict[Any, set[str]] = field(default_factory=dict)
    #: The reason of each call that was split before any ran whole. None once one has.
    _first_splits: list[Reason] | None = field(default_factory=list)

    def note_split(self, reason: Reason) -> Reason:
        if self._first_splits is not None and len(self._first_splits) <= _CALLS_IN_A_STEP:
            self._first_splits.append(reason)
        return reason

    def passing_split(self) -> Reason | None:
        """Note a call that ran whole. Return the reason of a split that lasted one step, as while a cache is filled."""
        splits, self._first_splits = self._first_splits, None
        return splits[0] if splits and len(splits) <= _CALLS_IN_A_STEP else None

    def keeps_changing(self, call: Call, program: str, most: int) -> bool:
        """Say whether this kind of call has needed too many programs already."""
        if len(self._programs) > _MAX_KINDS_OF_CALL:
            self._programs.clear()
        if len(known := self._programs.setdefault(call.signature, set())) < most:
            known.add(program)
        return program not in known

    def standing(self, module: nn.Module, call: Call, options: dict[str, Any]) -> Decision | None:
        """Return the decision that stands for this call, if one does."""
        known = self._decisions.get(call.signature, []) if self.has_read(module, call) else []
        return next((decision for decision in known if decision.stands(options)), None)

    def has_read(self, module: nn.Module, call: Call) -> bool:
        """Say whether the decisions so far were made for this block as it is now."""
        if (block := self.block) is None or len(self._decisions) > _MAX_KINDS_OF_CALL:
            return False
        return block.module is module and (block.dtype, block.device) == (call.dtype, call.device) and block.unchanged()

    def clear(self) -> list[Plan]:
        """Forget the block and its weights. Return the plans that were known."""
        known, self.block, self.pieces, self._decisions = self._decisions, None, None, {}
        return [each.outcome.plan for same in known.values() for each in same if isinstance(each.outcome, Compiled)]

    def new_decision(self, call: Call) -> Decision:
        known = self._decisions.setdefault(call.signature, [])
        lasting = [decision for decision in known[-_MAX_KINDS_OF_CALL:] if not decision._is_over]
        known[:] = [*lasting, Decision(positions=call.positions)]
        return known[-1]
