"""The balance rules: which order to visit rows in, given their sketches."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

if TYPE_CHECKING:
    from .vectors import Vectors

# The kernels are imported where they are used: drivers and workers hold rules too, and need no Numba.


def runs(labels: np.ndarray) -> list[np.ndarray]:
    """The indices of each distinct label, in their order."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)


def interleave(queues: list[np.ndarray], rng: np.random.Generator) -> np.ndarray:
    """Merge queues so that each keeps its order and is spread evenly over the whole."""
    if len(queues) == 1:
        return queues[0]
    times = [(np.arange(len(queue)) + rng.random(len(queue))) / max(len(queue), 1) for queue in queues]
    return np.concatenate(queues)[np.argsort(np.concatenate(times), kind="stable")]


def shuffle(rows: np.ndarray, strata: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
    """A random order; with strata, one that spreads each evenly."""
    if strata is None:
        return rng.permutation(rows)
    return interleave([rng.permutation(rows[run]) for run in runs(strata[rows])], rng)


@dataclass(frozen=True)
class Rule:
    """A way to order rows. Pass an instance as `balance=` to set its options."""

    needs_sketches: ClassVar[bool] = True
    follows_last_order: ClassVar[bool] = False

    def arrange(
        self,
        vectors: "Vectors",
        rows: np.ndarray,
        cuts: np.ndarray,
        strata: np.ndarray | None,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Permute `rows`, which index `vectors` and `strata`, for batches that start at `cuts`."""
        return shuffle(rows, strata, rng)


@dataclass(frozen=True)
class RandomBalance(Rule):
    """An exact reshuffle in each epoch. It needs no sketches."""

    needs_sketches: ClassVar[bool] = False


@dataclass(frozen=True)
class TreeBalance(Rule):
    """Halve the rows by pair passes, largest norms first, until each part is one global batch."""

    def arrange(
        self,
        vectors: "Vectors",
        rows: np.ndarray,
        cuts: np.ndarray,
        strata: np.ndarray | None,
        rng: np.random.Generator,
        roots: np.ndarray | None = None,
    ) -> np.ndarray:
        """With `roots`, which index `cuts`, rows only move between two consecutive roots."""
        from . import kernels

        roots = np.array([0, len(cuts) - 1]) if roots is None else roots
        rows = self._queue(vectors, rows, cuts[roots], strata, rng)
        kernels.split(*vectors.table, vectors.means, rows, cuts, roots, int(rng.integers(2**63)))
        # Left sorted by norm, a batch would give all its hard rows to rank 0.
        kernels.shuffle_runs(rows, cuts, rng.random(len(rows)))
        return rows

    @staticmethod
    def _queue(
        vectors: "Vectors",
        rows: np.ndarray,
        edges: np.ndarray,
        strata: np.ndarray | None,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Sort by version, stratum and falling norm. Pairing neighbours then halves every such class."""
        shuffled = rng.permutation(len(rows))
        rows = rows[shuffled]
        # A float's exponent and first mantissa bit: coarse enough to leave each epoch other pairs.
        keys = [~(vectors.norms[rows].view(np.uint32) >> 22).astype(np.uint16)]
        if strata is not None:
            keys.append(strata[rows])
        if np.ptp(vectors.version):
            keys.append(vectors.version[rows])
        if len(edges) > 2:
            keys.append(np.searchsorted(edges, shuffled, side="right"))
        return rows[np.lexsort(keys)]


@dataclass(frozen=True)
class _Walk(Rule):
    probabilistic: bool = False

    follows_last_order: ClassVar[bool] = True
    paired: ClassVar[bool]

    def arrange(
        self,
        vectors: "Vectors",
        rows: np.ndarray,
        cuts: np.ndarray,
        strata: np.ndarray | None,
        rng: np.random.Generator,
    ) -> np.ndarray:
        from . import kernels

        labels = vectors.version[rows].astype(np.int64)
        if strata is not None:
            labels += strata[rows].astype(np.int64) << 32
        queues = []
        for run in runs(labels):
            members = rows[run]
            version = vectors.version[members[0]]
            if version < 0:
                queues.append(rng.permutation(members))
                continue
            limits = np.zeros(len(members))
            if self.probabilistic:
                # The front has probability 1/2 - <s, d> / 2c, where c is the mean squared norm.
                limits = rng.uniform(-1, 1, len(members)) * vectors.norms[members].mean()
            codes, scale, _ = vectors.table
            queues.append(kernels.walk(codes, scale, vectors.means[version], members, self.paired, limits))
        return interleave(queues, rng)


@dataclass(frozen=True)
class PairBalance(_Walk):
    """CD-GraB: one pass over the last order, two rows at a time. `probabilistic` draws the signs."""

    paired: ClassVar[bool] = True


@dataclass(frozen=True)
class MeanBalance(_Walk):
    """GraB: one pass over the last order, each row less the mean. `probabilistic` draws the signs."""

    paired: ClassVar[bool] = False


RULES: dict[str, type[Rule]] = {
    "tree": TreeBalance,
    "pair": PairBalance,
    "mean": MeanBalance,
    "random": RandomBalance,
}


def resolve(balance: str | Rule) -> Rule:
    if isinstance(balance, Rule):
        return balance
    if not isinstance(balance, str) or balance not in RULES:
        raise ValueError(
            f"Unknown balance {balance!r}. Use one of {list(RULES)}, "
            "or a rule object such as PairBalance(probabilistic=True)."
        )
    return RULES[balance]()
