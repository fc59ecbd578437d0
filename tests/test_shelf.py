"""Gathering from many blocks gives what Arrow's `take` does."""

import pickle
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest

from ray_grab.data import disk
from ray_grab.data.blocks import Rows
from ray_grab.data.shelf import Numbered, Shelf
from ray_grab.order.rules import runs


def table_of(rng, count):
    longest, nulls = rng.choice([1, 4, 30]), rng.random(count) < rng.choice([0, 0.05, 1])
    sizes = rng.integers(longest, size=count)
    return pa.table(
        {
            "id": np.arange(count),
            "flag": rng.random(count) < 0.5,
            "text": pa.array([f"é{i}"[:size] * size for i, size in enumerate(sizes)], mask=nulls),
            "bytes": pa.array([rng.bytes(size) for size in sizes], pa.large_binary()),
            "tokens": pa.array([rng.integers(99, size=size).tolist() for size in sizes], pa.list_(pa.int16())),
            "floats": pa.array([[0.5] * size for size in sizes], pa.large_list(pa.float64()), mask=nulls),
            "long": pa.FixedShapeTensorArray.from_numpy_ndarray(rng.random((count, rng.choice([5, 1100])))),
        }
    )


@pytest.mark.parametrize("seed", range(40))
def test_rows_come_back_whole_from_any_blocks_and_nodes(seed):
    rng = np.random.default_rng(seed)
    table = table_of(rng, count := int(rng.integers(1, 90)))
    edges = np.unique([0, count, *rng.integers(count, size=rng.integers(8))])
    store = rng.choice([disk.move_out, lambda rows: pickle.loads(pickle.dumps(rows))])
    shelf = Numbered({a: store(Rows.pack(table[a:b])) for a, b in pairwise(edges)})
    rows = rng.integers(count, size=rng.integers(1, 120))
    assert shelf.gather(rows).to_block().equals(table.take(rows))
    places = runs(rng.integers(3, size=len(rows)))
    which, index = np.empty((2, len(rows)), np.int64)
    for number, run in enumerate(places):
        which[run], index[run] = number, np.arange(len(run))
    merged = Shelf([store(shelf.gather(rows[run])) for run in places]).take(which, index).to_block()
    merged.validate(full=True)
    assert merged.equals(table.take(rows))
    for wrong in (-1, count):
        with pytest.raises(IndexError):
            shelf.gather(np.array([wrong]))
