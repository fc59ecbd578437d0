"""From gathered rows to batches in each of Ray's formats."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from ray.data.block import Block, BlockAccessor

from ..epochs.messages import Delivery
from .blocks import Rows, access

Format = Literal["numpy", "pandas", "pyarrow", "block"]


@dataclass(frozen=True)
class Chunk:
    """Several of one rank's batches, gathered together."""

    turn: int  # seeds the preprocessor
    numbers: np.ndarray  # of its rows in the dataset
    rows: Rows
    cuts: list[int]
    positions: list[int]  # of each batch, in the epoch's order
    weights: tuple[str, np.ndarray] | None = None  # a column to add, once any preprocessor has run

    def deliveries(self, batches: Iterable[Any]) -> Iterator[Delivery]:
        if self.weights is not None:
            name, weights = self.weights
            batches = map(partial(_with_column, name), (weights[a:b].copy() for a, b in pairwise(self.cuts)), batches)
        return zip((self.numbers[a:b] for a, b in pairwise(self.cuts)), self.positions, batches, strict=True)


def _with_column(name: str, values: np.ndarray, batch: dict[str, np.ndarray] | Block) -> dict[str, np.ndarray] | Block:
    if name in (batch.column_names if isinstance(batch, pa.Table) else batch):
        raise ValueError(f"per_epoch_preprocessor returned a column {name!r}. Give Thin another weight_column.")
    if isinstance(batch, pa.Table):
        return batch.append_column(name, pa.array(values))
    return {**batch, name: values} if isinstance(batch, dict) else batch.assign(**{name: values})


def numpy_batches(chunk: Chunk) -> Iterator[dict[str, np.ndarray]]:
    plain, rest = chunk.rows.plain_columns(), chunk.rows.rest
    plain |= {name: values.to_numpy(zero_copy_only=False) for name, values in chunk.rows.blob_columns().items()}
    ordered = [(name, plain.get(name)) for name in chunk.rows.layout.names]
    for start, stop in pairwise(chunk.cuts):
        # Ray converts these batch by batch, because the result depends on the nulls and shapes in it.
        others = {} if rest is None else convert(access(rest).slice(start, stop, copy=False), "numpy")
        yield {name: others[name] if values is None else values[start:stop] for name, values in ordered}


def block_batches(chunk: Chunk) -> Iterator[Block]:
    block = access(chunk.rows.to_block())
    return (block.slice(start, stop, copy=False) for start, stop in pairwise(chunk.cuts))


def convert(batch: dict[str, np.ndarray] | Block, to: Format) -> Any:
    if isinstance(batch, dict):
        if to == "numpy":
            return batch
        batch = BlockAccessor.batch_to_block(batch)
    return batch if to == "block" else access(batch).to_batch_format(to)


def first_row(block: Block) -> dict[str, Any]:
    return next(access(BlockAccessor.batch_to_block(block)).iter_rows(public_row_format=True))


@dataclass(frozen=True)
class Recipe:
    """What the loop asked for: batches in `format`, each passed through `finish`."""

    format: Format
    finish: Callable[[Any], Any] | None = None
    one_by_one: bool = False  # `finish` may be slow, so prefetch counts batches, and gives each a thread
    move: Callable[[Iterator[list[Delivery]]], Iterator[list[Delivery]]] | None = None  # to a device
    # Done as the loop takes a batch. Thousands of tensors that wait would set off the garbage collector.
    wrap: Callable[[Any], Any] | None = None

    def batches(self, chunk: Chunk) -> Iterator[Delivery]:
        return chunk.deliveries(numpy_batches(chunk) if self.format == "numpy" else block_batches(chunk))

    def make(self, delivery: Delivery) -> Delivery:
        batch = convert(delivery[2], self.format)
        return *delivery[:2], batch if self.finish is None else self.finish(batch)

    def hand_over(self, delivery: Delivery) -> Delivery:
        return delivery if self.wrap is None else (*delivery[:2], self.wrap(delivery[2]))
