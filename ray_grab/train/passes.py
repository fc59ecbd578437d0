"""The coordinator's side of the ranks' passes."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import ray
from ray.exceptions import RayError

from ..data.background import Spreader
from ..data.reads import Read, Reads
from ..data.sites import Route, Sites
from ..epochs.epoch_state import EpochState
from ..epochs.messages import Briefing, Findings, PassKey, Record, Report, Scores
from ..epochs.progress import NO_METRICS
from ..epochs.schedule import Planned, Schedule
from ..order.planner import WINDOW_ROWS, Planner
from ..order.steps import Batching, Shard
from .meetings import Meeting, Ranks

_ARRIVAL_S = 10  # beyond timeout_s, for the first worker
_METRICS_WAIT_S = 5
_CALL_WINDOWS, _CALL_ROWS = 16, 2**17  # a rank's call gets no further window once it has either


class Located(NamedTuple):
    """Where rows are to be gathered."""

    stored: ray.ObjectRef
    places: np.ndarray | None
    turn: int


class Fetched(NamedTuple):
    """A rank's part of some windows."""

    shard: Shard
    located: Located
    end: int  # the number of the next window


class _Begun(NamedTuple):
    schedule: Schedule
    briefings: list[Briefing]
    notices: list[str]
    route: Route | None


@dataclass
class _Draft:
    """A schedule, and its windows as they become ready."""

    begun: "asyncio.Future[_Begun]"
    windows: "list[asyncio.Future[tuple[Planned, Located]]]" = field(default_factory=lambda: [asyncio.Future()])


@dataclass
class Epoch:
    number: int
    findings: Findings  # of the epoch before
    drafts: dict[Batching, _Draft] = field(default_factory=dict)  # a peek may ask for another batch size
    prepared: bool = False  # the next epoch is being planned
    joined: dict[int, Batching] = field(default_factory=dict)
    records: "list[asyncio.Future[None]]" = field(default_factory=list)
    end: Meeting = field(default_factory=Meeting)
    started: float = field(default_factory=time.monotonic)
    snapshots: "dict[bool, asyncio.Future[ray.ObjectRef]]" = field(default_factory=dict)  # of its start, by `sketches`
    fetched: Counter[tuple[int, bool]] = field(default_factory=Counter)

    async def schedule(self, batching: Batching) -> Schedule:
        return (await self.drafts[batching].begun).schedule


class Passes:
    """The event loop only keeps track of the ranks. `_run` is the one way to the state and the reads."""

    def __init__(self, ranks: int, per_replica: int, timeout_s: float) -> None:
        self._per_replica = per_replica  # ranks, of which the first speaks for all
        self._ranks, self._thread, self._spreader = Ranks(ranks, timeout_s), ThreadPoolExecutor(1), Spreader()
        self._lifelines: list[asyncio.Future[None]] = []
        # Ray says this of any thread, though only the event loop's must not wait.
        logging.getLogger(ray.get.__module__).addFilter(lambda record: "inside async actor" not in str(record.msg))

    async def set_up(
        self,
        planner: Planner,
        ingest: list[ray.ObjectRef],
        sites: Sites,
        first: Read | None,
        reread: bool | None,
        lazy: bool,
    ) -> None:
        loop = asyncio.get_running_loop()
        state = await loop.run_in_executor(self._thread, EpochState, planner, partial(sites.new, self._spreader))
        reads = Reads(state, ingest[0], first, reread, lazy)

        def run(job: Callable[..., Any], *args: Any) -> "asyncio.Future[Any]":
            return loop.run_in_executor(self._thread, job, state, reads, *args)

        self._run, self._epoch = run, Epoch(0, state.findings)
        self._any_stored = loop.run_in_executor(None, reads.any_stored)
        loop.call_later(self._ranks.timeout_s + _ARRIVAL_S, self._stop_if_alone)

    async def stored(self) -> list[ray.ObjectRef]:
        return [await self._any_stored]

    async def lifetime(self) -> None:
        """Never returns. Its result fails when either the caller or this actor dies."""
        await asyncio.Future()

    async def arrive(self, rank: int, holder: str, lifelines: list[ray.ObjectRef]) -> None:
        async def follow(lifeline: ray.ObjectRef) -> None:
            with suppress(RayError):
                await lifeline
            self._ranks.die(rank)

        self._ranks.arrive(rank, holder)
        for lifeline in lifelines:
            self._lifelines.append(asyncio.ensure_future(follow(lifeline)))
            self._lifelines[-1].add_done_callback(self._stop_if_alone)

    async def leave(self, rank: int, holder: str) -> None:
        self._ranks.leave(rank, holder)

    def _stop_if_alone(self, *_: object) -> None:
        # Ray Train keeps handles to this actor after fit() has ended.
        if all(lifeline.done() for lifeline in self._lifelines):
            ray.kill(ray.get_runtime_context().current_actor)

    async def _reach(self, number: int, limit_s: float | None = None) -> Epoch:
        self._ranks.check()
        if self._epoch.number < number:
            await self._ranks.wait(self._epoch.end, f"finish epoch {number - 1}", limit_s)
        if self._epoch.number != number:
            raise RuntimeError(f"This rank is at epoch {number} and the others are at {self._epoch.number}.")
        return self._epoch

    def _draft(self, batching: Batching, salt: int = 0) -> _Draft:
        """All its windows are planned before any later job runs, so no sketch that comes this way can change them."""
        epoch, loop, schedules = self._epoch, asyncio.get_running_loop(), []

        def begin(state: EpochState, reads: Reads) -> _Begun:
            state.start_over(salt)
            schedules.append(schedule := reads.schedule(batching))
            notices, reads.notices = reads.notices, []
            briefings = [state.briefing(schedule, rank) for rank in range(batching.ranks)]
            return _Begun(schedule, briefings, notices, Route.of(state))

        def publish(window: tuple[Planned, Located]) -> None:
            draft.windows.append(asyncio.Future())
            draft.windows[-2].set_result(window)

        def unfold(state: EpochState, reads: Reads) -> None:
            try:
                for window in schedules[0].unfold() if schedules else ():
                    located = Located(reads.stored, reads.places, epoch.number + state.progress.salt)
                    loop.call_soon_threadsafe(publish, (window, located))
            except Exception as error:
                loop.call_soon_threadsafe(lambda error: draft.windows[-1].set_exception(error), error)

        if batching not in epoch.drafts:
            draft = epoch.drafts[batching] = _Draft(self._run(begin))
            self._run(unfold)
        return epoch.drafts[batching]

    async def open(self, rank: int, key: PassKey, salt: int) -> tuple[Briefing, list[str], Route | None, Fetched]:
        """Also returns what the user is to be told."""
        await self._reach(key.epoch)
        draft = self._draft(key.batching, salt)
        self._later(lambda _, reads: reads.read_ahead())
        _, briefings, notices, route = await draft.begun
        told, notices[:] = ([], notices) if rank else (notices[:], [])
        briefing = briefings[rank // self._per_replica]
        return briefing.muted() if rank % self._per_replica else briefing, told, route, await self.fetch(rank, key, 0)

    async def fetch(self, rank: int, key: PassKey, first: int) -> Fetched:
        """Window `first`, and some that are ready after it: a call costs more than planning a random window does."""
        epoch = await self._reach(key.epoch)
        windows, shards = epoch.drafts[key.batching].windows, []  # type: list[asyncio.Future[Any]], list[Shard]
        _, located = await windows[first]
        if first > 1:  # no peek gets so far, and some loops show only at their end that they were epochs
            await self._prepare(epoch, key.batching)
        for window in windows[first : min(max(4 * first, 1), first + _CALL_WINDOWS, len(windows) - 1)]:
            (plan, start, weights), where = window.result()
            if where.stored != located.stored or sum(len(shard.rows) for shard in shards) >= _CALL_ROWS:
                break
            shards.append(plan.shard(rank // self._per_replica, start, weights))
        shard = Shard.join(shards)
        places = None if located.places is None else located.places[shard.rows]
        return Fetched(shard, located._replace(places=places), first + len(shards))

    def _later(self, job: Callable[..., Any], *args: Any) -> None:
        """For work whose failure also fails a call that some rank waits for."""
        self._run(job, *args).add_done_callback(asyncio.Future.exception)

    async def join(self, rank: int, key: PassKey) -> None:
        epoch = await self._reach(key.epoch)
        for other, theirs in epoch.joined.items():
            if theirs != key.batching:
                self._ranks.failure = ValueError(
                    f"Rank {rank} asked for {key.batching} and rank {other} for {theirs}. All ranks must iterate "
                    "with the same batch_size, drop_last and max_cost."
                )
        self._ranks.check()
        first, epoch.joined[rank] = not epoch.joined, key.batching
        if first and epoch.number == 0:
            # No sooner, because it would hold up the first batch.
            self._later(lambda state, _: state.site.warm_up(state.planner.rule))
        await self._prepare(epoch, key.batching)

    async def _prepare(self, epoch: Epoch, batching: Batching) -> None:
        if not epoch.prepared and epoch is self._epoch:
            epoch.prepared = True
            self._later(lambda state, _, schedule: state.prepare(schedule), await epoch.schedule(batching))

    async def record(self, key: PassKey, record: Record | Scores) -> None:
        """It does not wait for the state's thread, which a streamed read may hold for all of the epoch."""
        (await self._reach(key.epoch)).records.append(self._run(lambda state, _: state.record(record)))

    async def finish(self, rank: int, key: PassKey, report: Report) -> None:
        await self.join(rank, key)
        epoch = self._epoch
        epoch.end.values[rank] = report
        if len(epoch.end.values) == self._ranks.count:
            epoch.end.act(self._close(epoch, key.batching))

    async def _close(self, epoch: Epoch, batching: Batching) -> None:
        schedule, reports = await epoch.schedule(batching), [report for _, report in sorted(epoch.end.values.items())]

        def close(state: EpochState, reads: Reads) -> tuple[Findings, bool]:
            window_share = min((state.planner.stream_rows or WINDOW_ROWS) / len(schedule.plan.rows), 1)
            self._spreader.patience_s = (time.monotonic() - epoch.started) * window_share / 4
            state.close(schedule, reports[:: self._per_replica])
            return state.findings, reads.ready and state.planner.has_epoch(state.progress.epoch)

        await asyncio.gather(*epoch.records)
        findings, ready = await self._run(close)
        self._epoch = Epoch(epoch.number + 1, findings)
        if ready:
            self._draft(batching)  # planned while the ranks validate, report or save

    async def findings(self, number: int, patient: bool = False) -> Findings:
        """Of the epoch before `number`. Unless `patient`, it does not wait long for a rank to finish that."""
        try:
            metrics, verdict = (await self._reach(number, None if patient else _METRICS_WAIT_S)).findings
        except TimeoutError:
            metrics, verdict = NO_METRICS, f"Epoch {number - 1}: no figures yet, because some rank has not finished it."
        return Findings({**metrics, "ordering_tasks": self._spreader.tasks}, verdict)

    async def steps(self, batching: Batching) -> int:
        def count(state: EpochState, reads: Reads) -> int:
            reads.current()
            planner, epoch = state.planner, state.progress.epoch
            return planner.steps(epoch if planner.has_epoch(epoch) else epoch - 1, batching)

        return await self._run(count)
