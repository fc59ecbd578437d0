"""The factors of several steps, which become sketches in a few large products. Any thread may do that."""

from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from .factors import Factors
from .ledger import Claim
from .projection import Projection

# A product's rounding depends on its shape and on a row's place in it, and a sketch must not depend on where
# a checkpoint fell. So tiles have one size, and rows keep their places if a tile is finished in two parts.
TILE_ROWS = 2048


@dataclass(eq=False, slots=True)
class Entry:
    """What the backward pass through one forward pass left behind."""

    claim: Claim
    scale: Tensor | float  # undoes the scaling of the loss
    waiting: dict[tuple[int, bool, int], Factors] = field(default_factory=dict)  # by slot, bias and call
    projected: list[tuple[slice, Tensor]] = field(default_factory=list)  # columns of the sketch, and their terms

    @property
    def count(self) -> int:
        return self.claim.rows

    @property
    def usable(self) -> bool:
        return bool(self.waiting or self.projected)


class Tile:
    """Holds entries from the place `start` on."""

    def __init__(self, start: int, dim: int, device: torch.device, projections: dict[int, Projection]) -> None:
        self.entries: list[Entry] = []
        self.stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._start, self._dim, self._device, self._projections = start, dim, device, projections

    def finish(self) -> Tensor:
        entries, device = self.entries, self._device
        sizes = [entry.count for entry in entries]
        stop = self._start + sum(sizes)
        places, padding = slice(self._start, stop), max(TILE_ROWS - stop, 0)
        sketches = torch.zeros(sum(sizes), self._dim, dtype=torch.float32, device=device)
        for key in sorted({key for entry in entries for key in entry.waiting}):
            projection = self._projections[key[0]]
            found = [None, *(entry.waiting.get(key) for entry in entries), None]
            left, right = (_join(found, side, [self._start, *sizes, padding]) for side in (0, 1))
            sketches[:, projection.columns].add_(projection.sketch(Factors(left, right, key[1]), places).to(device))
        row = 0
        for entry in entries:
            for columns, part in entry.projected:
                sketches[row : row + entry.count, columns].add_(part.to(device))
            row += entry.count
        scales = [entry.scale for entry in entries]
        if any(isinstance(scale, Tensor) for scale in scales):
            tensors = (scale if isinstance(scale, Tensor) else sketches.new_full((), scale) for scale in scales)
            spread = torch.cat([scale.expand(size) for scale, size in zip(tensors, sizes, strict=True)])
        else:
            spread = torch.from_numpy(np.repeat(np.array(scales, np.float32), sizes))
        return sketches.mul_(spread.to(device, non_blocking=True)[:, None])


def to_host(tiles: list[Tile]) -> np.ndarray:
    """The sketches of all entries. On a GPU the calling thread waits for them, and training does not."""
    parts = []
    for tile in tiles:
        with nullcontext() if tile.stream is None else torch.cuda.stream(tile.stream):
            part = tile.finish().to("cpu", non_blocking=tile.stream is not None)
        if tile.stream is not None:
            tile.stream.record_event(torch.cuda.Event(blocking=True)).synchronize()
        parts.append(part.numpy())
    return np.concatenate(parts) if len(parts) > 1 else parts[0]


def _join(found: list[Factors | None], side: int, sizes: list[int]) -> Tensor:
    """One side of all factors, with zeros for the entries that lack it and for the padding."""
    parts: list = [None if factors is None else factors[side] for factors in found]
    like = next(part for part in parts if part is not None)
    zero = like.new_zeros(())
    filled = [zero.expand(n, like.shape[1]) if p is None else p for p, n in zip(parts, sizes, strict=True) if n]
    return torch.cat(filled).float()
