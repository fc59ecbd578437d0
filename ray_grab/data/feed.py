"""One rank's batches for one pass: gathered a chunk at a time, preprocessed, and prefetched."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, pairwise, repeat
from typing import NamedTuple

import numpy as np
from ray.data import Schema

from ..epochs.messages import Delivery
from ..order.steps import Shard, greedy_cuts
from .background import Spreader, in_threads, prefetch
from .batches import Chunk, Recipe
from .preprocess import Preprocess
from .store import Reader

_FIRST_STEPS, _MAX_STEPS = (1, 4, 16, 64, 256), 1024  # in a chunk: few at first, so that training starts at once
_MAX_PREPROCESSED_ROWS = 1024  # a preprocessor may make rows far larger


class Stored(NamedTuple):
    """One read of the dataset, as a rank needs it."""

    reader: Reader
    chunk_rows: int
    schema: Schema


@dataclass(frozen=True)
class StoredShard(Shard):
    stored: Stored
    places: np.ndarray  # of the rows in that read
    turn: int  # seeds the preprocessor


@dataclass
class Feed:
    preprocess: Preprocess | None
    spreader: Spreader
    weight_column: str | None
    remote_share: float = 0.0  # of the rows of the last whole pass, that were on other nodes

    def deliveries(self, shards: Iterator[StoredShard], recipe: Recipe, depth: int) -> Generator[Delivery, None, None]:
        """Nothing is read ahead before the second batch is asked for, so a peek leaves nothing behind."""
        with closing(self._lists(shards, recipe, depth)) as lists:
            moved = lists if recipe.move is None else recipe.move(lists)
            first = next(moved, [])
            while first:
                yield recipe.hand_over(first.pop())
            # On a device one list is read ahead, however deep the prefetch, which bounds the memory taken there.
            with closing(prefetch(moved, 1 if recipe.move else depth) if depth else (each for each in moved)) as later:
                for deliveries in later:
                    # Popped, so that a batch lives only as long as the loop keeps it.
                    deliveries.reverse()
                    while deliveries:
                        yield recipe.hand_over(deliveries.pop())

    def _lists(
        self, shards: Iterator[StoredShard], recipe: Recipe, depth: int
    ) -> Generator[list[Delivery], None, None]:
        chunks = self._chunks(shards)
        raw = map(recipe.batches, chunks) if self.preprocess is None else self.spreader.map(self.preprocess, chunks)
        if recipe.one_by_one:
            yield from in_threads(lambda one: [recipe.make(one)], chain.from_iterable(raw), depth)
        else:
            yield from (list(map(recipe.make, batches)) for batches in raw)

    def _chunks(self, shards: Iterator[StoredShard]) -> Iterator[Chunk]:
        count = remote = 0
        gaps = chain(_FIRST_STEPS, repeat(_MAX_STEPS))
        for shard in shards:
            reader, most, _ = shard.stored
            count, remote = count + len(shard.places), remote + reader.elsewhere(shard.places)
            chunk_rows = most if self.preprocess is None else min(most, _MAX_PREPROCESSED_ROWS)
            steps = greedy_cuts(shard.cuts, chunk_rows, gaps)
            gathered = reader.chunks(shard.places, shard.cuts[steps], most)
            for (start, stop), rows in zip(pairwise(steps), gathered, strict=True):
                cuts, weights = shard.cuts[start : stop + 1], None
                if self.weight_column is not None and shard.weights is not None:
                    weights = self.weight_column, shard.weights[cuts[0] : cuts[-1]]
                numbers, positions = shard.rows[cuts[0] : cuts[-1]], shard.positions[start:stop].tolist()
                yield Chunk(shard.turn, numbers, rows, (cuts - cuts[0]).tolist(), positions, weights)
        self.remote_share = remote / max(count, 1)
