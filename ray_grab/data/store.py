"""The rows: one store actor on each node that has workers, and the workers' reader."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, repeat
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import ray
from ray.data.block import Block
from ray.exceptions import RayError

from ..order.homes import Homes
from ..order.rules import runs
from ..order.steps import greedy_cuts, offsets
from ..order.table import Arrays, LocalTable
from . import disk, spread
from .blocks import Rows, access, concat
from .columns import Wanted
from .fingerprint import column_hashes
from .identity import COSTS, Digest
from .shelf import Numbered, Shelf


@dataclass(frozen=True)
class Receipt:
    sample: Block  # the block's first row, which shows its types
    columns: dict[str, pa.ChunkedArray]
    hashes: Arrays  # of each row's values, as "contents", and of any id, as "keys". A store keeps them to itself
    digest: int  # of the contents, in any order
    digests: dict[str, Digest]


def pack(wanted: Wanted, first_row: int, start: int, stop: int, blocks: list[Block]) -> tuple[Rows, Receipt]:
    """Rows `start` to `stop` of the joined blocks."""
    try:
        return _pack(wanted, first_row, access(concat(blocks)).slice(start, stop, copy=False))
    except Exception:
        _name_the_column(blocks)
        raise


def _pack(wanted: Wanted, first_row: int, block: Block) -> tuple[Rows, Receipt]:
    columns, hashes, rows = wanted.read(block), column_hashes(block), Rows.pack(block)
    identifying = hashes if wanted.id is None else {wanted.id: hashes[wanted.id]}
    costs = column_hashes(pa.table({COSTS: columns["cost"]})) if "cost" in columns else {}
    digests = {name: Digest.of(values, first_row) for name, values in (identifying | costs).items()}
    sample = Numbered({0: rows}).gather(np.zeros(1, np.int64)).to_block()
    contents = np.sum([*hashes.values()], axis=0)
    found = {"contents": contents} | ({} if wanted.id is None else {"keys": hashes[wanted.id]})
    found = {name: values.view(np.int64) for name, values in found.items()}
    return rows, Receipt(sample, columns, found, int(pd.util.hash_array(contents).sum()), digests)


def _name_the_column(blocks: list[Block]) -> None:
    for name in dict.fromkeys(name for block in blocks for name in access(block).column_names()):
        parts = [access(block).select([name]) for block in blocks if name in access(block).column_names()]
        try:
            _pack(Wanted(None, None, None, None), 0, concat(parts))
        except Exception as error:
            raise ValueError(
                f"Column {name!r} cannot be stored and shuffled ({error!r:.300}). Drop it, or convert it to one "
                "plain type in the dataset."
            ) from error


@ray.remote(num_cpus=0, max_concurrency=16)  # type: ignore[call-overload]
class RowStore:
    """Holds this node's part of each read of the dataset that is in use, and of the tables beside the rows."""

    def __init__(self, wanted: Wanted, coordinator: Any) -> None:
        self._wanted, self._lock = wanted, threading.Lock()
        self._blocks: dict[int, dict[int, Rows]] = defaultdict(dict)
        self._refs: dict[int, dict[int, ray.ObjectRef]] = defaultdict(dict)
        self._hashes: dict[int, dict[int, Arrays]] = defaultdict(dict)
        self._shelves: dict[int, Numbered] = {}
        actor = ray.get_runtime_context().current_actor
        threading.Thread(target=_outlive, args=(coordinator, actor), daemon=True).start()

    def add(self, read: int, first_row: int, start: int, stop: int, on_disk: bool, *blocks: Block) -> Receipt:
        rows, receipt = pack(self._wanted, first_row, start, stop, list(blocks))
        ref = None if on_disk else ray.put(rows)
        rows = disk.move_out(rows) if ref is None else ray.get(ref)
        with self._lock:
            self._blocks[read][first_row], self._hashes[read][first_row] = rows, receipt.hashes
            self._refs[read] |= {} if ref is None else {first_row: ref}
            self._shelves.pop(read, None)
        return replace(receipt, hashes={})

    def tabulate(self, read: int, part: spread.Part) -> None:
        """Move a complete read's hashes into their table."""
        pieces, start = self._hashes.pop(read, {}), 0
        for first_row in sorted(pieces):
            hashes = pieces.pop(first_row)
            part.apply(LocalTable.put, slice(start, start := start + len(hashes["contents"])), hashes)

    def serve(self, node: int, job: Callable[[], Any]) -> Any:
        return spread.serve(node, job)

    def refs(self, read: int) -> dict[int, ray.ObjectRef]:
        return self._refs[read]

    def gather(self, read: int, rows: np.ndarray) -> Rows:
        with self._lock:
            shelf = self._shelves[read] = self._shelves.get(read) or Numbered(self._blocks[read])
        return shelf.gather(rows)

    def drop(self, read: int) -> None:
        for held in (self._blocks, self._refs, self._shelves):
            held.pop(read, None)
        spread.drop(hashes_of(read))


def hashes_of(read: int) -> str:
    """The owner of their table."""
    return f"read {read}:"


def _outlive(coordinator: Any, actor: Any) -> None:
    with suppress(RayError):
        ray.get(coordinator.lifetime.remote())
    ray.kill(actor)


@dataclass
class SharedReader:
    """Gathers rows by number, in place, from the object store of this node."""

    refs: dict[int, ray.ObjectRef]  # by first row

    @cached_property
    def shelf(self) -> Numbered:
        return Numbered(dict(zip(self.refs, ray.get(list(self.refs.values())), strict=True)))

    def chunks(self, rows: np.ndarray, edges: np.ndarray, most: int) -> Iterator[Rows]:
        return map(self.shelf.gather, (rows[start:stop] for start, stop in pairwise(edges)))

    def elsewhere(self, rows: np.ndarray) -> int:
        return 0


@dataclass
class RemoteReader:
    """Gathers rows by number from the stores. A rank pulls only its own rows from other nodes."""

    stores: list[Any]
    read: int
    homes: Homes
    nodes: list[str]
    in_memory: bool  # all rows are in the object stores, so a rank can read those of its node in place

    @cached_property
    def _here(self) -> int:
        node = ray.get_runtime_context().get_node_id()
        return self.nodes.index(node) if node in self.nodes else -1

    @cached_property
    def _own(self) -> SharedReader:
        return SharedReader(ray.get(self.stores[self._here].refs.remote(self.read)))

    def _homes(self, rows: np.ndarray) -> np.ndarray:
        return self.homes.locate(rows)[0] if len(self.stores) > 1 else np.zeros(len(rows), np.uint8)

    def elsewhere(self, rows: np.ndarray) -> int:
        """How many are on other nodes than this one."""
        return int(np.count_nonzero(self._homes(rows) != self._here))

    def chunks(self, rows: np.ndarray, edges: np.ndarray, most: int) -> Iterator[Rows]:
        """The rows between each two edges. Calls are dear, so one round of them pulls up to `most` rows."""
        homes = self._homes(rows)
        own = (homes == self._here) & self.in_memory
        for low, high in pairwise(greedy_cuts(offsets(~own)[edges], most, repeat(len(edges)))):
            span = slice(edges[low], edges[high])
            yield from self._round(rows[span], homes[span], own[span], edges[low : high + 1] - edges[low])

    def _round(self, rows: np.ndarray, homes: np.ndarray, own: np.ndarray, edges: np.ndarray) -> Iterator[Rows]:
        away = np.flatnonzero(~own)
        places = [away[run] for run in runs(homes[away]) if len(run)]
        pieces = ray.get([self.stores[homes[run[0]]].gather.remote(self.read, rows[run]) for run in places])
        which, index = np.full(len(rows), len(pieces)), np.zeros(len(rows), np.int64)
        for number, run in enumerate(places):
            which[run], index[run] = number, np.arange(len(run))
        for start, stop in pairwise(edges):
            mine = start + np.flatnonzero(own[start:stop])
            index[mine] = np.arange(len(mine))
            here = [self._own.shelf.gather(rows[mine])] if len(mine) else []
            if len(mine) == stop - start:
                yield here[0]
            else:  # this also copies, so that no batch keeps a piece of the object store in use
                yield Shelf(pieces + here).take(which[start:stop], index[start:stop])


Reader = SharedReader | RemoteReader
