"""Gathering rows from many blocks."""

from types import SimpleNamespace

import numpy as np
import pyarrow as pa

from ..order.rules import runs
from ..order.steps import offsets
from .blocks import Layout, Rows, concat, take

_LONG_BYTES = 8192  # longer rows are copied one by one, into memory from Arrow's pool, which has no page faults
_INLINE_BYTES = 12  # so many are in the view itself


class _Records:
    """The same record of several blocks, as one array that has an entry at every address between them.

    So each row is copied once, by a single call, however many blocks there are.
    """

    def __init__(self, blocks: list[np.ndarray]) -> None:
        self._size = blocks[0].itemsize
        addresses = np.array([block.ctypes.data for block in blocks])
        self._starts = addresses - addresses.min()
        span = int((self._starts + [block.nbytes for block in blocks]).max()) - self._size + 1
        layout = {
            "data": (int(addresses.min()), True),
            "shape": (span,),
            "strides": (1,),
            "typestr": blocks[0].dtype.str,
        }
        self._all = np.asarray(SimpleNamespace(__array_interface__=layout | {"version": 3}, owners=blocks))

    def take(self, which: np.ndarray, index: np.ndarray) -> np.ndarray:
        at = self._starts[which] + index * self._size
        if self._size < _LONG_BYTES:
            return self._all[at]
        out = np.frombuffer(pa.allocate_buffer(len(at) * self._size), self._all.dtype)
        for place, start in enumerate(at.tolist()):
            out[place : place + 1] = self._all[start : start + 1]
        return out


class _Blobs:
    """The same column of several blocks. A view is four integers: length, prefix, buffer and offset."""

    def __init__(self, blocks: list[pa.Array]) -> None:
        blocks = [block.cast(pa.binary_view()) for block in blocks]
        self._views = _Records([np.frombuffer(block.buffers()[1], "V16", len(block)) for block in blocks])
        self._buffers = [buffer for block in blocks for buffer in block.buffers()[2:]]
        self._firsts = offsets(np.array([len(block.buffers()) - 2 for block in blocks])).astype(np.int32)
        self._valid = None
        if any(block.null_count for block in blocks):
            self._valid = _Records([block.is_valid().to_numpy(zero_copy_only=False) for block in blocks])

    def take(self, which: np.ndarray, index: np.ndarray) -> pa.Array:
        views = self._views.take(which, index).view(np.int32).reshape(-1, 4)
        views[:, 2] += self._firsts[which] * (views[:, 0] > _INLINE_BYTES)
        valid = None if self._valid is None else pa.array(self._valid.take(which, index)).buffers()[1]
        buffers = [valid, pa.py_buffer(views), *self._buffers]
        return pa.Array.from_buffers(pa.binary_view(), len(index), buffers).cast(pa.large_binary())


class Shelf:
    def __init__(self, blocks: list[Rows]) -> None:
        self._blocks, self._counts = blocks, np.array([block.count for block in blocks])
        layouts: list[Layout] = []
        for block in blocks:
            layouts += [] if block.layout in layouts else [block.layout]
        self._kinds = np.array([layouts.index(block.layout) for block in blocks])
        self._places = np.zeros(len(blocks), np.int64)  # of each block among those of its layout
        self._columns: list[tuple[list[_Records], list[_Blobs]]] = []
        for kind in range(len(layouts)):
            same = np.flatnonzero(self._kinds == kind)
            self._places[same] = np.arange(len(same))
            records, loose = (
                zip(*(getattr(blocks[i], name) for i in same), strict=True) for name in ("records", "blobs")
            )
            self._columns.append(([_Records(list(each)) for each in records], [_Blobs(list(each)) for each in loose]))

    def take(self, which: np.ndarray, index: np.ndarray) -> Rows:
        """Row `index[i]` of block `which[i]`, for each i."""
        if index.min() < 0 or (index >= self._counts[which]).any():
            raise IndexError("A row was asked of a block that does not have it.")
        if len(self._columns) > 1 and len(kinds := runs(self._kinds[which])) > 1:
            blocks = [self.take(which[run], index[run]).to_block() for run in kinds]
            return Rows.pack(take(concat(blocks), _inverse(kinds)))
        first, places, rest = self._blocks[which[0]], self._places[which], None
        if first.rest is not None:
            groups = runs(which.astype(np.min_scalar_type(len(self._blocks))))  # small labels sort in linear time
            rests = [take(self._blocks[which[run[0]]].rest, index[run]) for run in groups]
            rest = rests[0] if len(rests) == 1 else take(concat(rests), _inverse(groups))
        records, loose = self._columns[self._kinds[which[0]]]
        return Rows(
            len(index),
            first.layout,
            [x.take(places, index) for x in records],
            [x.take(places, index) for x in loose],
            rest,
        )


def _inverse(groups: list[np.ndarray]) -> np.ndarray:
    places = np.concatenate(groups)
    inverse = np.empty_like(places)
    inverse[places] = np.arange(len(places))
    return inverse


class Numbered:
    """Some of a dataset's blocks, by the number of their first row."""

    def __init__(self, blocks: dict[int, Rows]) -> None:
        self._starts = np.array(sorted(blocks))
        self._shelf = Shelf([blocks[start] for start in self._starts])

    def gather(self, rows: np.ndarray) -> Rows:
        which = np.searchsorted(self._starts, rows, side="right") - 1
        return self._shelf.take(which, rows - self._starts[which])
