"""Reading a dataset into the row stores: once, or again for each epoch."""

import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import ray
from ray.data import Dataset, ExecutionResources, Schema
from ray.data.dataset import MaterializedDataset

from ..order.planner import Planner
from ..order.table import chunks
from . import ids
from .background import prefetch
from .blocks import access, concat
from .columns import Wanted
from .feed import Stored
from .fingerprint import column_hashes, format_1_digest
from .identity import Digest, Identity
from .placement import Here, OnNodes, Piece, start_stores
from .reads import Read

logger = logging.getLogger("ray.train.ray_grab")

MAX_ROWS = 10_000_000_000
MAX_CENTRAL_ROWS = 500_000_000  # with an option that needs an array of all rows in one process
PROGRESS_S = 10.0
_BLOCK_BYTES, _CHUNK_BYTES = 64 * 2**20, 8 * 2**20
_MAX_JOINED = 1024  # input blocks in one stored block
_SMALL_BYTES = 128 * 2**20  # packed in less time than a store takes to start
_IN_MEMORY_SHARE = 0.5  # of a node's object store; further rows go to its disk
_PROBE_ROWS = 64, 4096  # the least and the most that are read again to find random transforms


class Steps(NamedTuple):
    """What a dataset's plan is made of."""

    computes: bool  # anything but reading files, or values that are there already
    keeps_order: bool  # no step moves or drops rows, unless inside a user's function
    streams: bool  # it has one source, and no step that needs all rows before it gives any


def capacities(nodes: list[str]) -> np.ndarray:
    """The size of each node's object store."""
    sizes = {node["NodeID"]: node["Resources"].get("object_store_memory", 0) for node in ray.nodes()}
    return np.array([sizes[node] for node in nodes])


def stored_block_bytes(share: float | None) -> int:
    return _BLOCK_BYTES if share is None else min(_BLOCK_BYTES, int(share / 16))


@dataclass
class Ingest:
    """With a `share`, in bytes, of each object store, all rows go to disk."""

    name: str
    dataset: Dataset
    steps: Steps
    ranks: int
    nodes: list[str]
    seats: np.ndarray | None  # as in `Homes`
    central: list[str]  # the options that MAX_CENTRAL_ROWS applies to
    wanted: Wanted
    share: float | None
    timeout_s: float
    planner: Callable[[int, int, pa.Table], Planner]  # from the rows, their bytes and the wanted columns

    def start(self, coordinator: Any, again: bool) -> None:
        """`again`: reads may follow that are not made in this process."""
        self._capacities, self._reads = capacities(self.nodes), 0
        self._room = self._most_room = self._capacities * _IN_MEMORY_SHARE * (self.share is None)
        self._check_limit(self.dataset.count() if isinstance(self.dataset, MaterializedDataset) else 0)
        small = isinstance(self.dataset, MaterializedDataset) and len(self.nodes) == 1 and not again
        small = small and self.dataset.size_bytes() <= min(_SMALL_BYTES, self._room[0]) and self.share is None
        self.stores = [] if small else start_stores(self.wanted, coordinator, self.nodes)
        self.dataset.context.execution_options.preserve_order = True

    def read(self, on_rows: Callable[[int, ray.ObjectRef], None] | None = None) -> Read:
        """`on_rows` is told how many rows can be gathered so far, and with which `Stored`."""
        number, self._reads = self._reads, self._reads + 1
        target: OnNodes | Here = Here(self.wanted)
        if self.stores:
            target = OnNodes(self.stores, self.nodes, number, self._room, self._capacities)
        count, size, told = 0, 0, time.monotonic()

        def progress() -> None:
            nonlocal told
            if not number and on_rows is None and time.monotonic() - told >= PROGRESS_S:
                told, memory, disk = time.monotonic(), (size - target.on_disk) / 1e6, target.on_disk / 1e6
                logger.info(
                    f"Reading dataset {self.name!r} before training: {count:,} rows so far. On {len(self.nodes)} "
                    f"node(s), {memory:,.0f} MB are in the object store and {disk:,.0f} MB in {tempfile.gettempdir()}."
                )

        def stored(complete: bool) -> ray.ObjectRef:
            reader, ranks = target.reader(complete), -(-self.ranks // len(self.nodes))
            chunk_bytes = min(_CHUNK_BYTES, (self.share or np.inf) / (16 * ranks))
            # Joining the samples also refuses, now, types that would clash in some later batch.
            samples = [receipt.sample for receipt in target.receipts[: None if complete else 1]]
            return ray.put(
                Stored(reader, int(chunk_bytes * count / max(size, count)), Schema(access(concat(samples)).schema()))
            )

        # Pieces start small if training waits for them, and on a cluster, so that a small dataset is spread evenly too.
        growth = 64 if on_rows else 0 if len(self.nodes) == 1 else 8 * len(self.nodes)
        for piece in _pieces(self._bundles(self.dataset, progress), stored_block_bytes(self.share), growth):
            count, size = piece.end_row, size + piece.size
            self._check_limit(count)
            target.add(piece, wait=on_rows is not None)
            if on_rows is not None:
                on_rows(count, stored(complete=False))
        self._check_count(count)
        rows, receipts = stored(complete=True), target.receipts
        if isinstance(target, OnNodes):
            self._room = self._most_room - (self._room - target.room)  # two reads are kept at a time
        if target.on_disk and self.share is None and not number:
            logger.warning(
                f"Dataset {self.name!r} takes over half of the object store, so the rest is read from local disk. If "
                "it is larger than memory, max_object_store_memory_fraction makes that much faster."
            )
        columns = pa.concat_tables([pa.table(r.columns) for r in receipts], promote_options="permissive")
        names = dict.fromkeys(name for receipt in receipts for name in receipt.digests)
        digests = {name: Digest.join([r.digests[name] for r in receipts if name in r.digests]) for name in names}
        kinds = ["contents"] if self.wanted.id is None else ["contents", "keys"]
        hashes, digest = target.hashes(kinds), sum(receipt.digest for receipt in receipts) % 2**64
        identity, planner = Identity(count, digests, hashes.column(kinds[-1])), self.planner(count, size, columns)
        planner.homes = target.homes and replace(target.homes, seats=self.seats)
        encoded = None if self.wanted.id is None else ids.encode(columns["id"], self.wanted.id)
        return Read(number, rows, planner, identity, hashes.column("contents"), digest, encoded)

    def drop(self, read: Read) -> None:
        ray.get([store.drop.remote(read.number) for store in self.stores])

    def starts_alike(self, read: Read) -> bool:
        """Whether the dataset's first rows, made again, all have values that `read` has."""
        rows = read.identity.rows
        count = min(rows, int(np.clip(rows // 8, *_PROBE_ROWS)))
        sample = self.dataset.limit(count)
        limits = sample.context.execution_options.resource_limits
        # One task at a time: those that are started after the limit has been reached are wasted.
        sample.context.execution_options.resource_limits = ExecutionResources.for_limits(
            1, limits.gpu, limits.object_store_memory, limits.memory
        )
        try:
            blocks = (block for bundle in self._bundles(sample, bool) for block in ray.get(list(bundle.block_refs)))
            found = [sum(column_hashes(block).values()) for block in blocks if access(block).num_rows()]
        finally:
            sample.context.execution_options.resource_limits = limits
        if sum(map(np.size, found)) != count:
            return False
        unknown = np.concatenate(found).view(np.int64)
        for part in chunks(rows):
            if not len(unknown := unknown[~np.isin(unknown, np.asarray(read.contents[part]))]):
                return True
        return False

    def format_1_digest(self, read: Read) -> str:
        """What format 1 saved in place of the rows' keys."""
        stored, count, total = ray.get(read.stored), read.identity.rows, 0
        for start in range(0, count, step := max(stored.chunk_rows, 1)):
            rows = np.arange(start, min(start + step, count))
            block = access(next(stored.reader.chunks(rows, np.array([0, len(rows)]), step)).to_block())
            block = block if self.wanted.id is None else access(block.select([self.wanted.id]))
            total += format_1_digest(block.to_arrow(), start)
        return f"{total % 2**64:016x}"

    def _check_count(self, rows: int) -> None:
        name, workers = self.name, self.ranks
        if not rows:
            raise ValueError(f"Dataset {name!r} is empty, so there is nothing to order. Check its paths and filters.")
        if rows < workers:
            raise ValueError(
                f"Dataset {name!r} has {rows} row(s) for {workers} workers. Use fewer workers or more rows."
            )

    def _check_limit(self, rows: int) -> None:
        if rows > MAX_ROWS:
            raise ValueError(
                f"Dataset {self.name!r} has over {MAX_ROWS:,} rows, the most that can be ordered. Train on parts."
            )
        if rows > MAX_CENTRAL_ROWS and self.central:
            raise ValueError(
                f"Dataset {self.name!r} has over {MAX_CENTRAL_ROWS:,} rows, the most that can be ordered with "
                f"{', '.join(self.central)}. Do without, or train on parts."
            )

    def _bundles(self, dataset: Dataset, progress: Callable[[], object]) -> Iterator[Any]:
        """Ray Data waits for ever for a free CPU. Where the workers hold them all, say so, and give up in the end."""
        since, warned = time.monotonic(), False

        def read() -> Iterator[Any]:
            yield from dataset.iter_internal_ref_bundles()  # the call itself waits for the first block

        def waiting() -> None:
            nonlocal warned
            progress()
            groups = [group for group in ray.util.placement_group_table().values() if group["state"] == "CREATED"]
            cpus = ray.cluster_resources().get("CPU", 0)
            if cpus - sum(bundle.get("CPU", 0) for group in groups for bundle in group["bundles"].values()) < 1:
                problem = (
                    f"Dataset {self.name!r} has given no rows for {time.monotonic() - since:.0f} s. Workers hold all "
                    f"{cpus:g} CPU(s), so none is left to read it. Add a CPU, or call materialize() on it before fit()."
                )
                if time.monotonic() - since >= self.timeout_s:
                    raise TimeoutError(problem)
                if not warned:
                    warned = True
                    logger.warning(problem)

        for bundle in prefetch(read(), 1, (min(PROGRESS_S, self.timeout_s), waiting)):
            progress()
            yield bundle
            since = time.monotonic()


def _pieces(bundles: Iterator[Any], block_bytes: int, growth: int) -> Iterator[Piece]:
    """Join small blocks and cut large ones. With `growth`, no piece waits for more than that part of all so far."""
    refs: list[ray.ObjectRef] = []
    first_row = rows = size = total = 0

    def cut() -> Iterator[Piece]:
        parts = min(max(round(size / block_bytes), 1), rows)
        for part in range(parts):
            start, stop = rows * part // parts, rows * (part + 1) // parts
            yield Piece(refs, first_row + start, start, stop, size // parts)

    for bundle in bundles:
        for ref, metadata in zip(bundle.block_refs, bundle.metadata, strict=True):
            if not metadata.num_rows:
                continue
            refs.append(ref)
            rows, size, total = rows + metadata.num_rows, size + metadata.size_bytes, total + metadata.size_bytes
            if size >= 0.75 * min(block_bytes, total / growth if growth else np.inf) or len(refs) == _MAX_JOINED:
                yield from cut()
                refs, first_row, rows, size = [], first_row + rows, 0, 0
    yield from cut()
