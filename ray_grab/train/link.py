"""A rank's connection to the coordinator actor."""

import logging
import threading
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import ray
from ray.data import Schema
from ray.exceptions import RayActorError

from ..data.feed import Stored, StoredShard
from ..data.sites import Route
from ..epochs import parts
from ..epochs.messages import Briefing, Findings, PassKey, Pause, Record, Report, Scores, Snapshot
from ..order.steps import Batching, Shard
from ..order.table import Arrays
from .coordinator import Loaded
from .passes import Fetched

logger = logging.getLogger("ray.train.ray_grab")

_MAX_UNANSWERED = 64


class _Holder:
    """Lives in a thread's local storage, and so ends with the thread."""


def _leave(coordinator: Any, rank: int, holder: str) -> None:
    with suppress(Exception):  # the cluster may be gone
        if ray.is_initialized():
            coordinator.leave.remote(rank, holder)


class ActorLink:
    def __init__(self, coordinator: Any, rank: int) -> None:
        self._coordinator, self._rank = coordinator, rank
        self.waited_s = self._told_s = 0.0  # for batches: in all, and up to the last epoch's line in the log
        self._local, self._lifeline = threading.local(), None
        self.salt = 0  # for a run that starts over
        self._stored: tuple[ray.ObjectRef, Stored] | None = None
        self._route: Route | None = None
        self._unanswered: deque[ray.ObjectRef] = deque()

    def arrive(self) -> None:
        """Have the coordinator count this rank as present until the calling thread, or its process, ends."""
        if not hasattr(self._local, "holder"):
            self._local.holder, name, first = _Holder(), uuid.uuid4().hex, self._lifeline is None
            self._lifeline = self._lifeline or self._coordinator.lifetime.remote()
            self._coordinator.arrive.remote(self._rank, name, [self._lifeline] * first)
            weakref.finalize(self._local.holder, _leave, self._coordinator, self._rank, name).atexit = False

    def open(self, key: PassKey) -> tuple[Briefing, Iterator[Shard]]:
        self.arrive()
        briefing, notices, self._route, first = self._call("open", self._rank, key, self.salt)
        for notice in notices:
            logger.warning(notice)

        def windows(fetched: Fetched) -> Iterator[StoredShard]:
            while True:
                shard, (ref, places, turn), end = fetched
                coming = None if shard.last else self._coordinator.fetch.remote(self._rank, key, end)
                if self._stored is None or self._stored[0] != ref:
                    self._stored = ref, ray.get(ref)
                yield StoredShard(
                    **vars(shard), stored=self._stored[1], places=shard.rows if places is None else places, turn=turn
                )
                if coming is None:
                    return
                fetched = self._get(coming)

        return briefing, windows(first)

    def schema(self) -> Schema:
        return ray.get(self._get(self._coordinator.stored.remote())[0]).schema

    def expected(self, header: dict[str, Any]) -> dict[str, Any]:
        """What a saved state has to say of its data."""
        self.arrive()
        return self._get(self._coordinator.expected.remote(header))

    def join(self, key: PassKey) -> None:
        self._call("join", self._rank, key)

    def record(self, key: PassKey, record: Record | Scores) -> None:
        sent = self._route.send(record) if self._route else None
        self._unanswered.extend([self._coordinator.record.remote(key, record)] if sent is None else sent)
        while len(self._unanswered) > _MAX_UNANSWERED:
            self._get(self._unanswered.popleft())

    def _release(self, key: PassKey) -> None:
        if self._route and (held := self._route.release()):
            self._unanswered.append(self._coordinator.record.remote(key, held))

    def finish(self, key: PassKey, report: Report) -> None:
        self._release(key)
        self._call("finish", self._rank, key, report)
        waited, self._told_s = self.waited_s - self._told_s, self.waited_s

        def tell(found: "Future[Findings]") -> None:
            if found.exception() is None:  # any error also reaches the loop
                logger.info(f"{found.result().verdict} Waited {waited:.2f} s for data.")

        if self._rank == 0:
            self._coordinator.findings.remote(key.epoch + 1, patient=True).future().add_done_callback(tell)

    def findings(self, epoch: int) -> Findings:
        return self._get(self._coordinator.findings.remote(epoch))

    def steps(self, batching: Batching) -> int:
        return self._get(self._coordinator.steps.remote(batching))

    def _pause(self, method: str, epoch: int, paused: Pause, sketches: bool) -> Any:
        if paused is not None:
            self._release(PassKey(epoch, paused[0]))
        return self._call(method, self._rank, epoch, paused, sketches)

    def snapshot(self, epoch: int, paused: Pause, sketches: bool) -> Snapshot:
        return ray.get(self._pause("snapshot", epoch, paused, sketches)[0])

    def save_parts(
        self,
        epoch: int,
        paused: Pause,
        sketches: bool,
        ranks: int,
        head: Callable[[dict[str, Any]], None],
        write: Callable[[dict[str, Any], int, dict[str, Any]], None],
    ) -> None:
        """`write` gets the header, number and arrays of each of this rank's parts, and on rank 0 `head` the header."""
        header = self._pause("begin_saving", epoch, paused, sketches)
        try:
            for part in range(self._rank, header["parts"], ranks):
                write(header, part, self._call("part", part))
            if self._rank == 0:
                head(header)
        finally:
            self._call("end_saving", self._rank)

    def load(self, snapshot: Snapshot, checksum: int, warm: bool) -> Loaded:
        self.arrive()
        self.salt, result = 0, self._call("load", self._rank, checksum, None if self._rank else snapshot, warm)
        return result

    def load_parts(self, header: dict[str, Any], checksum: int, ranks: int, read: Callable[[int], Arrays]) -> int:
        places, problem = self._call("begin_loading", self._rank, checksum, header), None
        try:
            for part in range(self._rank, header["parts"], ranks):
                slices, arrays = parts.slices(header, part), {k: v for k, v in read(part).items() if k in places}
                for name in [name for name in arrays if places[name] is not None]:
                    places[name][slices[name]] = arrays.pop(name)
                self._call("stage", part, arrays)
        except ValueError as error:
            problem = str(error)
        self.salt, (epoch, _) = 0, self._call("end_loading", self._rank, problem)
        return epoch

    def _call(self, method: str, *args: Any) -> Any:
        """After all sketches that were sent have been stored."""
        while self._unanswered:
            self._get(self._unanswered.popleft())
        return self._get(getattr(self._coordinator, method).remote(*args))

    @staticmethod
    def _get(ref: ray.ObjectRef) -> Any:
        try:
            return ray.get(ref)
        except RayActorError as error:
            raise RuntimeError(
                "The ray_grab coordinator died, or a row store did. With FailureConfig(max_failures=...), Ray Train "
                "restarts the run from its last checkpoint."
            ) from error
