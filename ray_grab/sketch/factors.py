"""A weight's per-example gradient as a sum of outer products, which is never formed."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# A product's rounding depends on its shape, and a sketch must not depend on where a checkpoint cut its tile.
# So positions are multiplied in blocks of one size.
BLOCK = 128


@dataclass(frozen=True)
class Lookup:
    """Stands for one-hot vectors of length `shape[-1]`, one for each id or summed over bags of ids."""

    ids: Tensor  # of the shape `shape[:-1]`, or with one more axis for the bags, or flat with `offsets`
    shape: tuple[int, ...]
    padding: int | None = None
    offsets: Tensor | None = None
    weights: Tensor | None = None
    mean: bool = False


Factor = Tensor | Lookup


class Factors(NamedTuple):
    """A row's gradient of `weight[i, j]` is the sum over its positions of `left[..., i] * right[..., j]`.

    Both have the same leading axes. `axis` says which one is the batch, if the layer knows. With `bias`,
    the layer adds a trainable vector whose gradient is the sum of `left`.
    """

    left: Factor
    right: Factor
    bias: bool = False
    axis: int | None = None


class Scratch:
    """Memory on one device that every tile uses again: on a CPU, fresh pages cost more than the products do."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._buffers = device, defaultdict(lambda: torch.empty(0))  # type: torch.device, dict[int, Tensor]

    def __call__(self, key: int, lines: int, width: int) -> Tensor:
        if len(self._buffers[key]) < lines * width:
            self._buffers[key] = torch.empty(lines * width, dtype=torch.float32, device=self.device)
        return self._buffers[key][: lines * width].view(lines, width)

    def upload(self, array: np.ndarray) -> Tensor:
        values = np.array(array, np.float32 if array.dtype.kind == "f" else None, order="C")
        return torch.from_numpy(values).to(self.device, non_blocking=True)


class Dense:
    """One side of many calls, with a line for each position."""

    def __init__(self, parts: list[Any], out: Tensor) -> None:
        self.values, start = out, 0
        parts = [part.view(-1, out.shape[1]) if part.ndim != 2 and part.is_contiguous() else part for part in parts]
        for shape, run in groupby(parts, lambda part: part.shape[1:]):
            same = [part if part.device == out.device else part.to(out.device) for part in run]
            stop = start + sum(part.numel() for part in same) // out.shape[1]
            place, start = out[start:stop].view(-1, *shape), stop
            # On a GPU, a cat that also converts launches a kernel for each part.
            torch.cat(same, out=place) if out.is_cpu or same[0].dtype == out.dtype else place.copy_(torch.cat(same))

    def times(self, basis: Tensor, out: Tensor) -> Tensor:
        blocks = self.values.view(-1, BLOCK, self.values.shape[1])
        places = out.view(len(blocks), BLOCK, -1)
        # A GPU also chooses its kernel by the number of blocks.
        group = 1 if not out.is_cpu and torch.are_deterministic_algorithms_enabled() else len(blocks)
        for some, place in zip(blocks.split(group), places.split(group), strict=True):
            torch.bmm(some, basis.expand(len(some), -1, -1), out=place)
        return out

    def transposed_times(self, other: Tensor) -> Tensor:
        """Over the first lines, as many as `other` has. An overflow counts as zero."""
        return self.values[: len(other)].to(other.dtype).nan_to_num_(0, 0, 0).T @ other


class OneHot:
    """The same for lookups, which must all be alike."""

    def __init__(self, parts: list[Any], count: int, length: int, scratch: Scratch) -> None:
        first, ids = parts[0], torch.cat([part.ids.reshape(-1) for part in parts]).to(scratch.device)
        sizes, lines = np.array([(part.ids.numel(), math.prod(part.shape[:-1])) for part in parts]).T
        if first.offsets is None:
            self._lines = scratch.upload(np.repeat(np.arange(count), np.repeat(sizes // lines, lines)))
        else:
            starts = torch.cat([part.offsets for part in parts]) + scratch.upload(
                np.repeat(sizes.cumsum() - sizes, lines)
            )
            self._lines = torch.searchsorted(starts, scratch.upload(np.arange(len(ids))), right=True) - 1
        weights = (ids != (-1 if first.padding is None else first.padding)).float()
        if first.mean:
            weights /= weights.new_zeros(count).index_add_(0, self._lines, weights).clamp(min=1)[self._lines]
        if first.weights is not None:
            weights *= torch.cat([part.weights.reshape(-1) for part in parts])
        self._ids, self._weights, self._count, self._length = ids % length, weights[:, None], count, length

    def times(self, basis: Tensor, out: Tensor) -> Tensor:
        return out.zero_().index_add_(0, self._lines, basis.index_select(0, self._ids).mul_(self._weights))

    def transposed_times(self, other: Tensor) -> Tensor:
        lines = torch.nn.functional.pad(other, (0, 0, 0, self._count - len(other)))[self._lines]
        return other.new_zeros(self._length, other.shape[1]).index_add_(0, self._ids, lines.mul_(self._weights))
