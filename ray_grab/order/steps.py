"""How an epoch's rows are cut into steps that every rank takes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from .checks import positive, whole


@dataclass(frozen=True)
class Batching:
    """Each of `ranks` asks for `size` rows in a step, or for rows that cost at most `max_cost` together."""

    ranks: int
    size: int | None
    drop_last: bool = False
    max_cost: float | None = None

    def __post_init__(self) -> None:
        if self.max_cost is None:
            object.__setattr__(self, "size", whole("batch_size", self.size))
        elif self.size is not None or self.drop_last:
            raise ValueError("max_cost replaces batch_size and drop_last. Pass it without them.")
        else:
            object.__setattr__(self, "max_cost", positive("max_cost", self.max_cost))
        object.__setattr__(self, "drop_last", bool(self.drop_last))

    def spare(self, rows: int) -> int:
        """How many of `rows` cannot be delivered in equal steps, or were asked to be dropped."""
        if rows < self.ranks:
            return rows
        if self.size is not None and (self.drop_last or self.size == 1):
            return rows % (self.ranks * self.size)
        return 0

    def usable(self, rows: int) -> int:
        if self.spare(rows) == rows:
            raise ValueError(
                f"The epoch has {rows} row(s), too few for one step of {self}. "
                "Use fewer workers, more rows, or a smaller batch without drop_last."
            )
        return rows - self.spare(rows)


@dataclass(frozen=True)
class Plan:
    """Rows in the order of delivery: step by step, and rank by rank inside a step."""

    rows: np.ndarray
    sizes: np.ndarray  # [steps, ranks]
    last: bool = True  # False for a window that the epoch goes on after

    @classmethod
    def join(cls, plans: list["Plan"]) -> "Plan":
        return cls(np.concatenate([p.rows for p in plans]), np.concatenate([p.sizes for p in plans]))

    @property
    def cuts(self) -> np.ndarray:
        """Where each global batch starts, and where the last one ends."""
        return offsets(self.sizes.sum(axis=1))

    def before(self, step: int) -> "Plan":
        return Plan(self.rows[: self.cuts[step]], self.sizes[:step])

    def imbalance(self, costs: np.ndarray) -> float:
        """The slowest rank's cost over the mean rank's, both summed over the steps."""
        slots = np.repeat(np.arange(self.sizes.size), self.sizes.ravel())
        loads = np.bincount(slots, costs[self.rows], self.sizes.size).reshape(self.sizes.shape)
        return float(loads.max(axis=1).sum() / loads.mean(axis=1).sum()) if loads.any() else 1.0

    def after(self, step: int) -> "Plan":
        return Plan(self.rows[self.cuts[step] :], self.sizes[step:])

    def windows(self, steps: int) -> Iterator["Plan"]:
        cuts, count = self.cuts, len(self.sizes)
        for low, high in pairwise(every(steps, count) if count else [0, 0]):
            yield Plan(self.rows[cuts[low] : cuts[high]], self.sizes[low:high], bool(high == count))

    def shard(self, rank: int, start: int = 0, weights: np.ndarray | None = None) -> "Shard":
        """One rank's part of a plan that begins at position `start` of the epoch. `weights` line up with `rows`."""
        sizes = self.sizes[:, rank]
        starts = offsets(self.sizes.ravel())[rank : -1 : self.sizes.shape[1]]
        own = spans(starts, sizes)
        rows = self.rows[own].astype(np.int64, copy=False)
        return Shard(rows, offsets(sizes), starts + start, self.last, None if weights is None else weights[own])


@dataclass(frozen=True)
class Shard:
    """Batch i is `rows[cuts[i]:cuts[i + 1]]`, and begins at `positions[i]` in the epoch's order."""

    rows: np.ndarray
    cuts: np.ndarray
    positions: np.ndarray
    last: bool
    weights: np.ndarray | None  # of the rows' losses, under thinning

    @classmethod
    def join(cls, shards: list["Shard"]) -> "Shard":
        return cls(
            np.concatenate([shard.rows for shard in shards]),
            offsets(np.concatenate([np.diff(shard.cuts) for shard in shards])),
            np.concatenate([shard.positions for shard in shards]),
            shards[-1].last,
            None if shards[0].weights is None else np.concatenate([shard.weights for shard in shards]),
        )


def offsets(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def spans(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """`arange(start, start + size)` for each pair, joined."""
    ends = np.cumsum(sizes)
    return np.repeat(starts - (ends - sizes), sizes) + np.arange(sizes.sum())


def every(step: int, stop: int) -> np.ndarray:
    """0, step, 2 * step, ... and `stop`."""
    return np.append(np.arange(0, stop, step), stop)


def greedy_cuts(totals: np.ndarray, most: int, gaps: Iterable[int]) -> np.ndarray:
    """Indices into rising `totals`: each the furthest within `most` and the next of `gaps`, but at least one on."""
    cuts, gaps = [0], iter(gaps)
    while (start := cuts[-1]) < len(totals) - 1:
        fitting = int(np.searchsorted(totals, totals[start] + most, side="right")) - 1
        cuts.append(max(min(fitting, start + next(gaps)), start + 1))
    return np.array(cuts)


def fill_tail(cuts: np.ndarray, ranks: int) -> np.ndarray:
    """Move cuts back until each step has a row for each rank. If rows are too few, drop the last step."""
    if cuts[-1] < ranks * (len(cuts) - 1):
        return fill_tail(cuts[:-1], ranks)
    needed = ranks * np.arange(len(cuts))
    return np.minimum.accumulate((cuts - needed)[::-1])[::-1] + needed


def even_sizes(cuts: np.ndarray, ranks: int) -> np.ndarray:
    """Rows for each step and rank, differing by at most one inside a step."""
    counts = np.diff(cuts)[:, None]
    return counts // ranks + (np.arange(ranks) < counts % ranks)
