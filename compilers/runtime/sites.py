"""What a run remembers about each place in the model that has a block."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..blocks.arguments import Call
from ..blocks.block import Block
from ..blocks.host import HostOptions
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

    def stands(self, block: Block, call: Call, options: HostOptions) -> bool:
        if isinstance(self.outcome, Building) and self.outcome.task.done():
            return False
        match = self.match
        return match is None or (match.globals.unchanged() and match.trace.guards.options_hold(block, call, options))


@dataclass
class Site:
    path: str
    label: str
    block: Block | None = None
    #: Found when the block is first split.
    pieces: list[Router] | None = None
    _decisions: dict[Any, list[Decision]] = field(default_factory=dict)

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

    def decision(self, block: Block, call: Call, options: HostOptions) -> Decision:
        """Return the decision that stands for this call, or else a new one."""
        known = self._decisions.setdefault(call.signature, [])
        if (found := next((decision for decision in known if decision.stands(block, call, options)), None)) is None:
            known.append(found := Decision())
            del known[:-_MOST_KINDS_OF_CALL]
        return found
