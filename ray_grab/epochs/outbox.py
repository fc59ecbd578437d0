"""A rank's sketches on their way to the leader."""

from collections.abc import Callable

import numpy as np

from ..order.sketches import Sketches
from ..order.steps import spans
from ..sketch.tile import Tile, to_host
from .lane import Lane

_SEND_VALUES = 2**20

Vectors = list[tuple[np.ndarray, np.ndarray]]  # positions in the epoch's order, and a vector for each


def encode(parts: Vectors) -> tuple[np.ndarray, Sketches]:
    positions, vectors = zip(*parts, strict=True)
    # Large parts are encoded where they lie, and small ones together.
    blocks = vectors if vectors[0].size > 2**14 else [np.concatenate(vectors)]
    return np.concatenate(positions), Sketches.join([Sketches.encode(block) for block in blocks])


class Outbox:
    """Finishes tiles on a thread of its own, and gives `send` the vectors in bulk, from either thread."""

    def __init__(self, send: Callable[[Vectors], None]) -> None:
        self.usable = False  # some vector was finite; read it after `flush`
        self._send, self._lane = send, Lane("sketches", backlog=2)
        self._ready: Vectors = []
        self._values = 0

    def add_tiles(self, tiles: list[Tile], starts: list[int]) -> None:
        """`starts` has the position of each forward pass in the tiles, or -1."""
        self._lane.post(self._finish, tiles, np.array(starts))

    def add_vectors(self, positions: np.ndarray, vectors: np.ndarray) -> None:
        self.settle()
        self._queue(positions, vectors)

    def settle(self) -> None:
        self._lane.settle()

    def flush(self) -> None:
        self.settle()
        self._send_ready()

    def clear(self) -> None:
        self.settle()
        self._ready, self._values = [], 0

    def _finish(self, tiles: list[Tile], starts: np.ndarray) -> None:
        sizes = np.array([rows.count for tile in tiles for rows in tile.entries])
        positions = np.where(np.repeat(starts, sizes) < 0, -1, spans(starts, sizes))
        self._queue(*_one_for_each(positions, to_host(tiles)))

    def _queue(self, positions: np.ndarray, vectors: np.ndarray) -> None:
        if len(positions):
            self.usable = self.usable or bool(np.isfinite(vectors).all(axis=1).any())
            self._ready.append((positions, vectors))
            self._values += vectors.size
        if self._values >= _SEND_VALUES:
            self._send_ready()

    def _send_ready(self) -> None:
        ready, self._ready, self._values = self._ready, [], 0
        if ready:
            self._send(ready)


def _one_for_each(positions: np.ndarray, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Drop unclaimed rows, and sum those that went through the model more than once."""
    if positions[0] >= 0 and (np.diff(positions) > 0).all():
        return positions, vectors
    unique, inverse = np.unique(positions, return_inverse=True)
    sums = np.zeros((len(unique), vectors.shape[1]), np.float32)
    np.add.at(sums, inverse, vectors)
    return unique[unique >= 0], sums[unique >= 0]
