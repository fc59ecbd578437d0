"""Which read of the dataset an epoch gets, and how its rows line up with the sketches.

Rows are numbered as the run's first read had them, and keep their numbers through every later read and resume.
This module is light to import: a coordinator whose dataset is read only once never loads Ray Data.
"""

import threading
import zlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import ray

from ..epochs import checkpoint
from ..epochs.epoch_state import EpochState
from ..epochs.messages import Snapshot
from ..epochs.schedule import Schedule
from ..epochs.site import Site
from ..order.planner import Planner
from ..order.rules import RandomBalance
from ..order.steps import Batching, Plan, even_sizes, every, fill_tail
from .identity import Digest, Identity, by_key, by_position, explained_by_chance, needs_keys, same_values

if TYPE_CHECKING:
    from .ingest import Ingest

UNMATCHED = (
    "Each read of the dataset gives other rows, or gives changed rows in another order, so they cannot keep their "
    "sketches. Every epoch is an exact shuffle of its read, with no balancing. To get balancing, remove "
    "random_shuffle() and random filters, or set id_column if only the order changes."
)


@dataclass(frozen=True)
class Read:
    number: int
    stored: ray.ObjectRef  # of a `Stored`
    planner: Planner
    identity: Identity
    contents: Any  # a table's column, with a hash of each row's values
    digest: int  # of those, in any order
    ids: np.ndarray | None


class Reads:
    """Used from the thread that has the `state`. Reading runs on one of its own.

    Args:
        first: None to stream it.
        reread: None to find out whether the transforms are random.
        lazy: Whether two reads can differ at all.
    """

    def __init__(
        self, state: EpochState, ingest: ray.ObjectRef, first: Read | None, reread: bool | None, lazy: bool
    ) -> None:
        self.notices: list[str] = []
        self.places: np.ndarray | None = None  # of each row in the current read, if they are not the same
        self._state, self._ingest_ref, self._reread, self._lazy = state, ingest, reread, lazy
        self._thread, self._streams = ThreadPoolExecutor(1, "ray_grab reads"), first is None
        self._epoch: int | None = None  # that has the current read
        self._next: Future[Read | None] | None = None
        self._read: Read | None = None
        self._matched, self._arrived, self._arrival = True, 0, threading.Condition()
        self.stored: Any = None
        self._first: Future[Read] = self._thread.submit(lambda: first or self._ingest.read(self._on_rows))
        self._first.add_done_callback(lambda _: self._on_rows(self._arrived, None))
        if first is not None:
            self.current()

    @cached_property
    def _ingest(self) -> "Ingest":
        return ray.get(self._ingest_ref)

    def _on_rows(self, count: int, stored: ray.ObjectRef | None) -> None:
        with self._arrival:
            self._arrived, self.stored = count, stored or self.stored
            self._arrival.notify_all()

    def current(self) -> Read:
        """Waits for the end of a streamed read."""
        if self._read is None:
            self._renumber(self._first.result())
        assert self._read is not None
        return self._read

    def wait_for_rows(self, known: int = 0) -> int | None:
        """More rows than `known`, or None if the read has ended."""
        with self._arrival:
            self._arrival.wait_for(lambda: self._first.done() or self._arrived > known)
            return None if self._first.done() else self._arrived

    def any_stored(self) -> ray.ObjectRef:
        """Some rows of the first read, as soon as there are any. Any thread may ask."""
        self.wait_for_rows()
        return self.stored if self._arrived else self._first.result().stored

    @property
    def ready(self) -> bool:
        """Whether `schedule` would not have to wait for a read."""
        return self._next is None or self._next.done()

    def schedule(self, batching: Batching) -> Schedule:
        """The current epoch's, on a read that no other epoch has had if the dataset is read again."""
        state, progress = self._state, self._state.progress
        if self._epoch not in (None, progress.epoch) and self._next is not None:
            (read, self._next), last = (self._next.result(), None), self.current()
            if read is not None and self._reread is not False:
                self._adopt(read, self._identity, keep=self.places)
            if read is not None:
                self._thread.submit(self._ingest.drop, last if self._read is read else read)
        self._epoch = progress.epoch
        if self._streams and not (progress.epoch or progress.salt or state.paused or state.store):
            state.planner.check(batching)
            return Schedule(batching, None, self._stream(batching))
        self.current()
        return state.schedule(batching)

    def read_ahead(self, always: bool = False) -> None:
        if self._next is None and self._lazy and (always or self._reread is not False):
            self._next = self._thread.submit(self._read_again, self.current(), always)

    def _read_again(self, last: Read, always: bool) -> Read | None:
        ingest = self._ingest
        # A dataset's start says nothing about its other branches, and behind a shuffle it costs a whole read.
        if self._reread is None and not always and ingest.steps.streams and ingest.starts_alike(last):
            self._reread = False
            return None
        read = ingest.read()
        if self._reread is None:
            self._reread = last.digest != read.digest
        return read

    def _stream(self, batching: Batching) -> Iterator[Plan]:
        """The stored order, so that it cannot depend on when rows arrive."""
        step, start, arrived = self._state.planner.step_rows(batching), 0, 0
        while (now := self.wait_for_rows(arrived)) is not None:
            # The last two steps may have to share their rows.
            arrived, count = now, max((now - start) // step - 2, 0) * step
            if count:
                yield Plan(np.arange(start, start + count), even_sizes(every(step, count), batching.ranks), last=False)
                start += count
        count = self.current().identity.rows
        cuts = fill_tail(every(step, batching.usable(count) - start), batching.ranks)
        yield Plan(np.arange(start, start + cuts[-1]), even_sizes(cuts, batching.ranks))

    def _renumber(self, read: Read) -> None:
        """Number the rows as `read` has them."""
        self._read, self.stored, self.places = read, read.stored, None
        self._identity, self.ids = read.identity, read.ids
        self._state.replan(read.planner if self._matched else replace(read.planner, rule=RandomBalance()))

    def _adopt(self, read: Read, known: Identity, keep: np.ndarray | None = None) -> bool:
        """Go on with `read`, for rows that are numbered as in `known`. Returns whether they could be matched."""
        new, places = read.identity, None
        matched = same_values(known, new)
        if needs_keys(known, new):
            places = by_key(np.asarray(known.keys), np.asarray(new.keys))
            matched = places is not None
        if not matched and read.ids is None and by_position(known, new, self._ingest.steps.keeps_order):
            matched, places = True, keep
        if not matched or not self._matched:
            self.notices += [UNMATCHED] * self._matched
            self._matched = False
            self._renumber(read)
            self._state.reset(self._state.progress)
            return False
        if places is None or (np.diff(places) == 1).all():
            self._renumber(read)
            return True
        self._read, self.stored, self.places = read, read.stored, places
        self._identity = new._replace(keys=np.array(known.keys), moved=True)
        self._state.replan(read.planner.renumbered(places))
        return True

    def snapshot(self, schedule: Schedule | None, reports: list[Any], sketches: bool) -> Snapshot:
        read, snapshot = self.current(), checkpoint.take(self._state, schedule, reports, sketches)
        snapshot.header.update(
            identity=read.identity.summary(), columns=read.identity.columns, moved=self._identity.moved
        )
        snapshot.arrays.update(
            {"keys": self._identity.keys} | ({"ids": self.ids} if sketches and self.ids is not None else {})
        )
        return snapshot

    def expected(self, header: dict[str, Any]) -> dict[str, object]:
        """What a saved state has to say of its data to be of this dataset."""
        read = self.current()
        if "columns" not in header:
            costs = read.planner.costs
            return {
                **read.identity.summary(),
                "data": self._format_1_digest,
                "costs": None if costs is None else zlib.crc32(costs.data),
            }
        summary = read.identity.summary()
        if not self._lazy or all(header["identity"].get(name) == value for name, value in summary.items()):
            return summary
        if self._next is not None and self._next.result() is None:
            self._next = None
        self.read_ahead(always=True)
        second = self._next and self._next.result()
        saved = _saved(header)
        return {} if second and explained_by_chance(saved, read.identity, second.identity) else summary

    @cached_property
    def _format_1_digest(self) -> str:
        return self._ingest.format_1_digest(self.current())

    def stage(self, header: dict[str, Any]) -> tuple[Site, dict[str, Any]]:
        """A new site, and blank arrays in it for what `restore` will need of a state that comes in parts."""
        read, forms = self.current(), header["arrays"]
        site, wanted = self._state.new_site(read.planner), forms.keys() - {"ids"}
        wanted -= set() if needs_keys(_saved(header), read.identity) else {"keys"}
        wanted &= wanted if header["identity"]["rows"] == read.identity.rows else {"sizes"}
        arrays = checkpoint.columns_for(site, {name: forms[name][0] for name in wanted})
        return site, arrays | {name: site.zeros(*forms[name]) for name in wanted - arrays.keys()}

    def restore(self, snapshot: Snapshot, site: Site | None = None) -> None:
        read, header, self._epoch, self._matched = self.current(), snapshot.header, None, True
        keyed = "columns" in header
        if not self._adopt(read, _saved(header, snapshot.arrays.get("keys")) if keyed else read.identity):
            # Which rows were trained on is not known, so the epoch begins again.
            return checkpoint.restore_progress(self._state, snapshot)
        if read.ids is not None and self.places is not None:
            from .ids import take

            self.ids = take(read.ids, self.places)
        costs_changed = keyed and header["identity"]["costs"] != read.identity.summary()["costs"]
        checkpoint.restore(self._state, snapshot, costs_changed, site)

    def carry_over(self, snapshot: Snapshot) -> dict[str, int]:
        from .ids import match

        self.current()
        assert self.ids is not None
        self._epoch = None
        return checkpoint.carry_over(self._state, snapshot, *match(self.ids, snapshot.arrays["ids"]))


def _saved(header: dict[str, Any], keys: np.ndarray | None = None) -> Identity:
    columns = {name: Digest(*values) for name, values in header["columns"].items()}
    return Identity(header["identity"]["rows"], columns, keys, header.get("moved", True))
