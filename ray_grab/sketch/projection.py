"""From one weight's factors to its columns of the sketch, on the factors' device."""

import numpy as np
import torch
from torch import Tensor

from . import bases as learning
from .bases import SIDES, Arrays
from .factors import Factor, Factors, project, transposed_product

_MOMENT_VALUES = 2**22  # of a factor, read for the moments in one sampled step


class Projection:
    """Holds a slot's bases. The right one has an extra line, for the constant input of a bias."""

    def __init__(
        self,
        bases: Arrays,
        seed: int,
        slot: int,
        slots: int,
        dim: int,
        lengths: tuple[int, int],
        device: torch.device,
    ) -> None:
        def tensor(array: np.ndarray) -> Tensor:
            return torch.from_numpy(np.array(array, order="C")).to(device, non_blocking=True)

        self.lengths = lengths
        left = learning.basis(bases, seed, slot, "left", lengths[0])
        right = learning.basis(bases, seed, slot, "right", lengths[1] + 1)
        self._probes = tensor(left), tensor(right)
        chosen, weights = learning.coordinates(bases, slot, slots, dim, (left.shape[1], right.shape[1]))
        columns, i, j = chosen
        self.columns = slice(int(columns[0]), int(columns[-1]) + 1) if len(columns) else None
        used = i.max(initial=0) + 1, j.max(initial=0) + 1
        self._bases = tensor(left[:, : used[0]]), tensor(right[:, : used[1]])
        self._pairs, self._weights = tensor(i * used[1] + j), tensor(weights)
        self._picks = tensor(i), tensor(j)

    @staticmethod
    def _project(left: Factor, right: Factor, bias: bool, bases: tuple[Tensor, Tensor]) -> list[Tensor]:
        inputs = project(right, bases[1][:-1])
        return [project(left, bases[0]), inputs.add_(bases[1][-1]) if bias else inputs]

    def sketch(self, factors: Factors, rows: slice = slice(None)) -> Tensor:
        left, right = (side[rows] for side in self._project(*factors[:3], self._bases))
        if left.shape[1] == 1:
            products = left[:, 0].index_select(1, self._picks[0]).mul_(right[:, 0].index_select(1, self._picks[1]))
        else:
            products = (left.transpose(1, 2) @ right).flatten(1).index_select(1, self._pairs)
        return products.mul_(self._weights)

    def moments(self, factors: Factors, scale: Tensor | float) -> dict[str, Tensor]:
        """This step's terms of the moments. An overflow spoils all of a term, which then counts as zero."""
        left, right = self._project(*factors[:3], self._probes)
        positions = left.shape[1]
        rows = min(len(left), max(_MOMENT_VALUES // (positions * max(self.lengths)), 1))
        left, right = left[:rows] * scale, right[:rows] / positions
        constant = right.sum((0, 1))[None] * factors.bias
        terms = [
            transposed_product(factors.left, left).mul_(scale),
            torch.cat([transposed_product(factors.right, right), constant]),
        ]
        named = {side: term.nan_to_num_(0, 0, 0) for side, term in zip(SIDES, terms, strict=True)}
        return {**named, "rows": left.new_full((), rows)}
