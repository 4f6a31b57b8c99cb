"""What a run remembers about each place in the model that has a block."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..blocks.arguments import Call
from ..blocks.block import Block
from ..blocks.routing import Router
from .catalogue import Match
from .outcomes import Building, Compiled, Outcome
from .plan import Plan

_MOST_KINDS_OF_CALL = 64


@dataclass
class Decision:
    """The outcome for one kind of call, once it is known. It stands while the match's guards hold."""

    outcome: Outcome | None = None
    match: Match | None = None

    def stands(self, options: dict[str, Any]) -> bool:
        if isinstance(self.outcome, Building) and self.outcome.task.done():
            return False
        match = self.match
        return match is None or (match.watch.unchanged() and match.trace.guards.options_hold(options))


@dataclass
class Site:
    path: str
    label: str
    block: Block | None = None
    #: Found when the block is first split.
    pieces: list[Router] | None = None
    _decisions: dict[Any, list[Decision]] = field(default_factory=dict)
    _programs: dict[Any, set[str]] = field(default_factory=dict)

    def keeps_changing(self, call: Call, program: str, most: int) -> bool:
        """Say whether this kind of call has needed too many programs already."""
        if len(self._programs) > _MOST_KINDS_OF_CALL:
            self._programs.clear()
        if len(known := self._programs.setdefault(call.signature, set())) < most:
            known.add(program)
        return program not in known

    def current_block(self, module: nn.Module, call: Call) -> Block | None:
        """Return the reading of the block, unless it must be read again."""
        if (block := self.block) is None or len(self._decisions) > _MOST_KINDS_OF_CALL:
            return None
        is_same = block.module is module and (block.dtype, block.device) == (call.dtype, call.device)
        return block if is_same and block.unchanged() else None

    def clear(self) -> list[Plan]:
        """Forget the block and its weights. Return the plans that were known."""
        known, self.block, self.pieces, self._decisions = self._decisions, None, None, {}
        return [each.outcome.plan for same in known.values() for each in same if isinstance(each.outcome, Compiled)]

    def decision(self, call: Call, options: dict[str, Any]) -> Decision:
        """Return the decision that stands for this call, or else a new one."""
        known = self._decisions.setdefault(call.signature, [])
        if (found := next((decision for decision in known if decision.stands(options)), None)) is None:
            known.append(found := Decision())
            del known[:-_MOST_KINDS_OF_CALL]
        return found
