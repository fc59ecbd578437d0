"""Dealing a step's rows to the ranks so that their work is equal."""

import itertools

import numpy as np

from .kernels import compiled
from .steps import Batching, Plan, even_sizes, fill_tail


@compiled
def sort_runs(costs: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """The permutation that sorts each run by rising cost. Ties keep their order."""
    order = np.arange(len(costs))
    for run in range(len(cuts) - 1):
        start, stop = cuts[run], cuts[run + 1]
        order[start:stop] = start + np.argsort(costs[start:stop], kind="mergesort")
    return order


@compiled
def _assign(costs: np.ndarray, cuts: np.ndarray, room: np.ndarray, turns: np.ndarray) -> np.ndarray:
    """Each row, in order, goes to the least loaded rank with room, after every rank has had one.

    `turns` says which rank a step begins with, so that none always gets the heaviest row.
    """
    ranks = room.shape[1]
    slots = np.empty(len(costs), np.int64)
    load = np.zeros(ranks)
    for step in range(len(cuts) - 1):
        load[:] = 0
        for i in range(cuts[step], cuts[step + 1]):
            rank = (i - cuts[step] + turns[step]) % ranks if i - cuts[step] < ranks else np.argmin(load)
            room[step, rank] -= 1
            load[rank] = load[rank] + costs[i] if room[step, rank] else np.inf
            slots[i] = step * ranks + rank
    return slots


@compiled
def _fill(costs: np.ndarray, ranks: int, budget: float) -> np.ndarray:
    """Cut wherever the next row no longer fits the least loaded rank, as `_assign` will deal them."""
    cuts = [0]
    load = np.zeros(ranks)
    for i in range(len(costs)):
        if i - cuts[-1] >= ranks and load.min() + costs[i] > budget:
            cuts.append(i)
            load[:] = 0
        load[i - cuts[-1] if i - cuts[-1] < ranks else np.argmin(load)] += costs[i]
    cuts.append(len(costs))
    return np.array(cuts)


def budget_cuts(costs: np.ndarray, edges: np.ndarray, batching: Batching) -> np.ndarray:
    """Steps within the budget, none of which crosses one of `edges`."""
    assert batching.max_cost is not None
    cuts = [np.zeros(1, np.int64)]
    for start, stop in itertools.pairwise(edges):
        filled = _fill(costs[start:stop], batching.ranks, batching.max_cost)
        cuts.append(start + fill_tail(filled, batching.ranks)[1:])
    return np.concatenate(cuts)


def deal(costs: np.ndarray, cuts: np.ndarray, batching: Batching, rng: np.random.Generator) -> Plan:
    """A plan over the indices of `costs` whose global batches are those between `cuts`."""
    costs = costs[: cuts[-1]]
    room = even_sizes(cuts, batching.ranks)
    if batching.max_cost is None:
        order = sort_runs(-costs, cuts)
    else:
        order = np.arange(len(costs))
        room[:] = len(costs) + 1
    slots = _assign(costs[order], cuts, room, rng.integers(batching.ranks, size=len(room)))
    sizes = np.bincount(slots, minlength=room.size).reshape(room.shape)
    return Plan(order[np.argsort(slots, kind="stable")], sizes)
