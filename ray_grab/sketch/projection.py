"""From one weight's factors over many steps to its columns of the sketch, on the factors' device."""

import torch
from torch import Tensor

from ..order.table import Arrays
from . import bases as learning
from .bases import SIDES
from .factors import BLOCK, Dense, Factors, Lookup, OneHot, Scratch

Side = Dense | OneHot


class Projection:
    """Holds a slot's bases. The right one has an extra line, for the constant input of a bias."""

    def __init__(
        self, bases: Arrays, seed: int, slot: int, slots: int, dim: int, lengths: tuple[int, int], scratch: Scratch
    ) -> None:
        self.lengths, self._scratch = lengths, scratch
        sizes = dict(zip(SIDES, (lengths[0], lengths[1] + 1), strict=True))
        left, right = (learning.basis(bases, seed, slot, side, size) for side, size in sizes.items())
        # Bases that were learned for other layers, or another width, give this one no columns until they are renewed.
        self.unlearned = bool(bases) and any(len(bases.get(f"{slot}.{side}", ())) != sizes[side] for side in SIDES)
        chosen, weights = learning.coordinates(bases, slot, slots, dim, (left.shape[1], right.shape[1]))
        self.columns = slice(chosen[0, 0], chosen[0, -1] + 1) if chosen.size and not self.unlearned else None
        self._left, self._right, self._picks, self._weights = map(scratch.upload, (left, right, chosen[1:], weights))

    def project(self, calls: list[Factors], count: int) -> tuple[list[Side], list[Tensor]]:
        """Both sides of calls that have `count` positions in all, and their products with the bases."""
        sides: list[Side] = []
        lines = count + -count % BLOCK
        for side, length in enumerate(self.lengths):
            parts = [call[side] for call in calls]
            lookups = isinstance(parts[0], Lookup)
            sides.append(
                OneHot(parts, count, length, self._scratch)
                if lookups
                else Dense(parts, self._scratch(side, lines, length))
            )
        left = sides[0].times(self._left, self._scratch(2, lines, self._left.shape[1]))[:count]
        right = sides[1].times(self._right[:-1], self._scratch(3, lines, self._right.shape[1]))[:count]
        return sides, [left, right.add_(self._right[-1]) if calls[0].bias else right]

    def products(self, projected: list[Tensor]) -> Tensor:
        """Each position's term of the columns."""
        shape = len(projected[0]), self._picks.shape[1]
        left, right = (
            torch.index_select(side, 1, self._picks[i], out=self._scratch(4 + i, *shape))
            for i, side in enumerate(projected)
        )
        return left.mul_(right).mul_(self._weights)

    @staticmethod
    def moments(sides: list[Side], projected: list[Tensor], weights: Tensor, bias: bool) -> list[Tensor]:
        """The terms of the first positions, which have a weight on each side; and the bias's line."""
        # For the same sums, wherever a checkpoint falls.
        exact = weights.double() if weights.is_cpu or torch.are_deterministic_algorithms_enabled() else weights
        left, right = ((projected[side][: weights.shape[1]] * exact[side]).nan_to_num_(0, 0, 0) for side in (0, 1))
        terms = [sides[0].transposed_times(left), sides[1].transposed_times(right)]
        return [*terms, right.sum(0, keepdim=True)] if bias else terms
