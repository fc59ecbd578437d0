"""Which delivered rows a forward pass belongs to.

An input that is a delivered tensor, or a view of one, settles it. Otherwise the loop's habits do. If the
first forward pass follows the first batch, the loop keeps pace: it trains on what it was last given. If
more batches came before it, the loop either skipped some or reads ahead, and the two can look alike. It is
then taken to train on every batch in turn, and `trusted` says at the end whether the counts bore that out.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_leaves

from . import origin
from .origin import Origin


class Claim(NamedTuple):
    step: int  # counted from the start of the pass
    offset: int
    rows: int
    origin: Origin


def _witness(batch: Any) -> Callable[[], Any]:
    """Something that is alive for as long as the loop keeps the batch."""
    leaves = [leaf for leaf in tree_leaves(batch) if type(leaf).__weakrefoffset__]
    return weakref.ref(leaves[0]) if leaves else lambda: None


class Ledger:
    """The record of one pass.

    Args:
        counted: The loop calls `advance` after each batch, and its loader may read ahead unseen.
        keeps_pace: The loop did so in its last pass.
    """

    def __init__(self, counted: bool = False, keeps_pace: bool = False) -> None:
        self.batches: list[tuple[int, int]] = []  # position in the epoch's order, rows
        self.exhausted = False
        self.trained = False
        self.certain = False  # that the loop keeps pace
        self._serial = next(origin.serials)
        self._counted, self._kept_pace = counted, keeps_pace and not counted
        self._in_turn: bool | None = None
        self._first: Callable[[], Any] = lambda: None
        self._holds_batches = False
        self._done = self._steps = 0
        self._guessed = False
        self._outlived = False  # training went on after the pass had ended

    def deliver(self, position: int, rows: int, batch: Any) -> None:
        if not self.batches:
            self._first = _witness(batch)
        origin.mark(batch, self._serial, len(self.batches))
        self.batches.append((position, rows))

    @property
    def consumed(self) -> int:
        """Batches that the loop is done with. One that it has only read ahead does not count."""
        return self._done if self._holds_batches else len(self.batches)

    @property
    def keeps_pace(self) -> bool:
        return (self.certain and len(self.batches) > 1) or (self._kept_pace and not self._outlived)

    @property
    def trusted(self) -> bool:
        if self.certain or not self._guessed:
            return True
        if self._in_turn:
            return self._steps == len(self.batches) and (self._outlived or self._counted)
        return self.exhausted and not self._outlived and self._done == len(self.batches)

    def claim(self, inputs: list[Tensor]) -> Claim | None:
        """Called as a forward pass begins."""
        if not self.batches or not inputs:
            return None
        source, tensor = origin.trace(inputs)
        if source.step is not None and source.serial != self._serial:
            return None
        believed = self.current()
        step = believed if source.step is None else source.step
        if step >= len(self.batches):
            return None
        span = origin.rows_in(tensor, self.batches[step][1])
        return span and Claim(step, *span, source)

    def current(self) -> int:
        """The step that the loop is believed to be in."""
        if self._in_turn is None:
            self.certain = len(self.batches) == 1
            self._in_turn = not self.certain and not self._kept_pace
            self._holds_batches = not self.certain and (self._counted or self._first() is not None)
        return self._done if self._in_turn else len(self.batches) - 1

    def credit(self, claim: Claim) -> None:
        """Called when the claim's first gradient arrives."""
        self.trained = True
        self._guessed |= claim.origin.step is None
        if not self._counted:
            self._finish(claim.step)

    def advance(self) -> None:
        self.trained = True
        self._finish(self.current())

    def _finish(self, step: int) -> None:
        self._outlived |= self.exhausted
        if step >= self._done:
            self._done = step + 1
            self._steps += 1

    def settle(self, claims: list[Claim]) -> list[int]:
        """Each claim's position in the epoch's order, or -1 if another input contests its step."""
        rivals = defaultdict(set)
        for claim in claims:
            rivals[claim.step].add(claim.origin.serial)
        return [
            self.batches[claim.step][0] + claim.offset
            if claim.origin.step is not None or len(rivals[claim.step]) == 1
            else -1
            for claim in claims
        ]
