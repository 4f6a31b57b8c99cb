"""A block's weights in the forms that its package takes."""

from contextlib import ExitStack

import torch
from torch import Tensor

from ..blocks.block import Block
from ..blocks.host import Host
from ..devices import device_for
from ..ir.sizes import Shapes, evaluate
from ..passes.recipes import Recipe
from ..support.strides import dense
from .prepacking import PrepackedCopy, PrepackedWeightCache

#: No cache has this generation, so the copies count as out of date.
_NO_GENERATION = -1


class PlanWeights:
    """A block's weights for its package: dense, and channels-last where a recipe asks.

    It keeps no copies, as a GPU is short of memory.
    """

    def __init__(self, block: Block, recipes: dict[int, Recipe], host: Host) -> None:
        """Take the `recipes` by the index of their weight in the block."""
        self._block = block
        self._recipes = recipes
        self._host = host
        #: The last result of `current`, if it stays valid, and those of its weights that were passed as they are.
        self._ready: list[Tensor] | None = None
        self._unconverted: list[Tensor] = []

    @property
    def is_fully_prepacked(self) -> bool:
        """Whether each weight that would be faster prepacked has its copy. Always True here, where none would be."""
        return True

    @property
    def prepacked_addresses(self) -> tuple[int, ...]:
        """The addresses of the copies that a call would read now, on which a captured graph depends."""
        return ()

    def prepare(self) -> None:
        """Make the prepacked copies, unless they are up to date. This class has none, and does nothing."""

    def current(self, stack: ExitStack) -> list[Tensor]:
        """Return the weights for one call. They are valid until the stack closes.

        Later calls may be given the same list, so don't change it.
        """
        self.prepare()
        if self._ready is not None and all(map(Tensor.is_contiguous, self._unconverted)):
            return self._ready
        sources = self._block.current_weights(stack)
        weights = [self._convert(index, source) for index, source in enumerate(sources)]
        pairs = enumerate(zip(weights, sources, strict=True))
        is_lasting = self._block.is_resident and all(self._lasts(index, *pair) for index, pair in pairs)
        self._ready = weights if is_lasting else None
        self._unconverted = [each for index, each in enumerate(sources) if is_lasting and index not in self._recipes]
        return weights

    def for_any_size(self, stack: ExitStack) -> list[Tensor]:
        """Return the weights for a call at other sizes than the plan's own."""
        return self.current(stack)

    def _lasts(self, index: int, converted: Tensor, source: Tensor) -> bool:
        """Say whether later calls may reuse a converted weight. The host can undo a rearrangement at any time."""
        return converted is source and index not in self._recipes

    def _convert(self, index: int, source: Tensor) -> Tensor:
        """Return one weight in the layout that the package takes.

        The host may rearrange the model's own weight to channels-last for it.
        """
        if (recipe := self._recipes.get(index)) is None:
            return dense(source)
        if not source.is_contiguous(memory_format=torch.channels_last):
            source = self._host.weights.channels_last(self._block.module, self._block.weights[index], source)
        return recipe.stand_in(source)


class OneDnnWeights(PlanWeights):
    """A block's weights as oneDNN's prepacked copies, which the model keeps from run to run where they fit."""

    def __init__(
        self, block: Block, recipes: dict[int, Recipe], host: Host, shapes: Shapes, cache: PrepackedWeightCache
    ) -> None:
        super().__init__(block, recipes, host)
        self._cache = cache
        #: For each weight that oneDNN takes, the size of its convolution's input.
        self._sizes = {
            index: [evaluate(size, shapes) for size in recipe.size]
            for index, recipe in recipes.items()
            if recipe.geometry
        }
        #: Their fastest forms, with None where there is no room for one.
        self._prepacked: dict[int, Tensor | None] = {}
        #: The copies among those, each with its source.
        self._copies: list[tuple[PrepackedCopy, Tensor]] = []
        self._addresses: tuple[int, ...] = ()
        self._generation = _NO_GENERATION

    @property
    def is_fully_prepacked(self) -> bool:
        """Bring the copies up to date, and say whether each weight for oneDNN then has its fastest form."""
        self.prepare()
        return all(tensor is not None for tensor in self._prepacked.values())

    @property
    def prepacked_addresses(self) -> tuple[int, ...]:
        """Bring the copies up to date, and return the addresses of oneDNN's weights, with 0 for a missing copy."""
        self.prepare()
        return self._addresses

    def prepare(self) -> None:
        """Ask the cache for the copies again, if its generation has changed or a weight has been written."""
        if self._generation == self._cache.generation:
            if all(copy.is_of(source) for copy, source in self._copies):
                return
            self._cache.verify_again(mid_run=True)
        generation = self._cache.generation
        self._generation = _NO_GENERATION
        self._ready = None
        self._prepacked = {}
        self._copies = []
        for index in self._sizes:
            self._prepacked[index] = self._prepack(index)
        self._addresses = tuple(map(_address, self._prepacked.values()))
        self._generation = generation  # only now, as making a copy may run out of memory

    def for_any_size(self, stack: ExitStack) -> list[Tensor]:
        """Return the weights without the prepacked copies, which oneDNN takes very long to convert for another size."""
        self.prepare()
        return [
            self._recipes[index].stand_in(source) if index in self._sizes else self._convert(index, source)
            for index, source in enumerate(self._block.current_weights(stack))
        ]

    def _prepack(self, index: int) -> Tensor | None:
        """Return a weight's fastest form, which is itself or a copy. None if it is not resident, or gets no copy."""
        weight, recipe, size = self._block.weights[index], self._recipes[index], self._sizes[index]
        if weight.resident is None or recipe.takes_as_it_is(weight.resident, size):
            return weight.resident
        if (copy := self._cache.get(weight, recipe, size, self._host.memory)) is None:
            return None
        self._copies.append((copy, weight.resident))
        return copy.tensor

    def _lasts(self, index: int, converted: Tensor, source: Tensor) -> bool:
        """Say whether later calls may reuse a converted weight, as they may a prepacked copy."""
        if index in self._sizes:
            return converted is source or converted is self._prepacked[index]
        return super()._lasts(index, converted, source)

    def _convert(self, index: int, source: Tensor) -> Tensor:
        """Return a weight's prepacked form if it has one, or else its stand-in or its plain conversion."""
        if index not in self._sizes:
            return super()._convert(index, source)
        prepacked = self._prepacked[index]
        return self._recipes[index].stand_in(source) if prepacked is None else prepacked


def plan_weights(
    block: Block, recipes: dict[int, Recipe], host: Host, shapes: Shapes, cache: PrepackedWeightCache
) -> PlanWeights:
    """Return what prepares a block's weights on its device."""
    if device_for(block.device).prepacks_weights:
        return OneDnnWeights(block, recipes, host, shapes, cache)
    return PlanWeights(block, recipes, host)


def _address(tensor: Tensor | None) -> int:
    """Return the address of a tensor's data, even in oneDNN's layout, or 0 for None."""
    if tensor is None:
        return 0
    return int(torch.ops.mkldnn.data_ptr(tensor) if tensor.is_mkldnn else tensor.data_ptr())
