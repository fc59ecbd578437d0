"""The one place that knows every row's sketch. The coordinator actor and rank 0 of a sampler each hold one."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ..order.planner import Planner
from ..order.sketches import MISSING, Sketches, default_dim
from ..order.steps import Batching, Plan
from ..order.window import Window, view
from ..sketch import bases
from ..sketch.bases import Arrays
from .messages import Briefing, Report
from .schedule import Schedule

Mapper = Callable[[Callable[[Window], Plan], Iterable[Window]], Iterator[Plan]]

SAMPLED_STEPS, SAMPLED_ROWS = 16, 2048  # the least that bases are learned from
RUN_STEPS = 16
NO_METRICS = {
    "batch_noise": math.nan,
    "run_noise": math.nan,
    "load_imbalance": 1.0,
    "rows_without_sketch": 0,
    "rows_left_out": 0,
}


@dataclass
class Progress:
    epoch: int = 0
    version: int = 0  # of the sketches that are taken now
    due: int = 0  # the next epoch with fresh sketches
    interval: int | None = None
    keeps_pace: bool = False
    metrics: dict[str, float] = field(default_factory=partial(dict, NO_METRICS))


@dataclass(frozen=True)
class Paused:
    """An epoch that a checkpoint interrupted."""

    plan: Plan
    batching: Batching
    drawn: int
    reports: list[Report]  # by rank

    @property
    def step(self) -> int:
        return self.reports[0].step


class Leader:
    def __init__(self, planner: Planner, allocate: Callable[..., np.ndarray] = np.zeros) -> None:
        self.planner, self.allocate = planner, allocate
        self.progress = Progress()
        self.table: Sketches | None = None
        self.bases: Arrays = {}
        self.last_order: np.ndarray | None = None
        self.paused: Paused | None = None
        self.prepared: tuple[int, Schedule] | None = None  # an epoch, and its schedule from the table as it is

    def schedule(self, batching: Batching, mapper: Mapper = map) -> Schedule:
        """Plan the current epoch. This changes nothing, so a peek at the data does no harm."""
        epoch, paused = self.progress.epoch, self.paused
        if paused is None:
            if self.prepared and self.prepared[0] == epoch and self.prepared[1].batching == batching:
                return self.prepared[1]
            return self._schedule(epoch, batching, self.last_order, mapper)
        plan = paused.plan
        if batching != paused.batching:
            plan = self.planner.redeal(plan, paused.step, paused.batching, batching, epoch)
        return Schedule(batching, paused.drawn, iter([plan.after(paused.step)]), plan.before(paused.step))

    def prepare(self, schedule: Schedule, mapper: Mapper = map) -> None:
        """If the current epoch takes no sketches, plan the one after it now, while the ranks train."""
        epoch, rule = self.progress.epoch + 1, self.planner.rule
        if (self.progress.due >= epoch or not rule.needs_sketches) and self.planner.has_epoch(epoch):
            last_order = schedule.plan.rows if rule.follows_last_order else None
            self.prepared = epoch, self._schedule(epoch, schedule.batching, last_order, mapper).made()

    def _schedule(self, epoch: int, batching: Batching, last_order: np.ndarray | None, mapper: Mapper) -> Schedule:
        known = self.table is not None and bool((self.table.version != MISSING).any())
        drawn, windows = self.planner.windows(epoch, batching, self.table if known else None, last_order)
        return Schedule(batching, drawn, mapper(Window.plan, windows))

    def briefing(self, schedule: Schedule, rank: int) -> Briefing:
        progress = self.progress
        fresh = progress.epoch >= progress.due
        steps = schedule.drawn // self.planner.step_rows(schedule.batching)
        sample_every = max(min(steps // SAMPLED_STEPS, schedule.drawn // SAMPLED_ROWS), 1)
        # Bases are learned in the epoch before they are used.
        learning = progress.epoch + 1 >= (self._next_due() if fresh else progress.due)
        saved = self.paused.reports[rank :: schedule.batching.ranks] if self.paused else []
        return Briefing(
            epoch=progress.epoch,
            step=schedule.first_step,
            fresh=fresh,
            sample_every=sample_every if learning else 0,
            dim=None if self.table is None else self.table.dim,
            default_dim=default_dim(self.planner.count),
            bases=self.bases,
            keeps_pace=saved[0].keeps_pace if saved else progress.keeps_pace,
            moments=bases.add([report.moments for report in saved]),
            fill=saved[0].fill if saved else 0,
        )

    def _next_due(self) -> int:
        # The first sketches are taken on random bases, so better ones follow at once.
        return self.progress.epoch + ((self.progress.interval or 1) if self.progress.version else 1)

    def record(self, schedule: Schedule, positions: np.ndarray, sketches: Sketches) -> None:
        """Store the sketches of the rows at `positions` in the epoch's order."""
        rows, self.prepared = schedule.plan.rows[positions], None
        if self.table is None:
            self.table = Sketches.missing(self.allocate((self.planner.count, sketches.dim), np.int8))
        if sketches.dim != self.table.dim:
            raise ValueError(
                f"Sketches have {sketches.dim} coordinates on one rank and {self.table.dim} on another. "
                "Use the same number on all ranks."
            )
        if self.planner.mixer is not None:
            # Of a repeated row only the last visit is kept, so that arrival order cannot matter.
            keep = np.flatnonzero(schedule.final_visits[positions])
            rows, sketches = rows[keep], sketches.take(keep)
        version = np.where(sketches.version == MISSING, MISSING, self.progress.version)
        self.table.put(rows, Sketches(sketches.codes, sketches.scale, version))

    def close(self, schedule: Schedule, reports: list[Report]) -> None:
        """End the epoch, given every rank's report in the order of the ranks."""
        progress, table = self.progress, self.table
        plan = schedule.plan.before(max(report.step for report in reports))
        metrics = {**progress.metrics, "rows_left_out": schedule.drawn - len(plan.rows)}
        progress.interval = progress.interval or reports[0].interval
        progress.keeps_pace = all(report.keeps_pace for report in reports)
        if table is not None:
            taken = table.version == progress.version
            if not all(report.trusted for report in reports):
                table.forget(taken)
                self.prepared = None
            elif taken.any():
                vectors = view(table)
                assert vectors is not None
                noise = vectors.noise(plan.rows, plan.cuts, progress.version, (1, RUN_STEPS))
                metrics["batch_noise"], metrics["run_noise"] = noise
                progress.due, progress.version = self._next_due(), progress.version + 1
            moments = bases.add([report.moments for report in reports])
            self.bases = bases.learn(self.bases, moments, self.planner.seed, table.dim)
        if self.planner.rule.needs_sketches:
            known = 0 if table is None else int((table.version[plan.rows] != MISSING).sum())
            metrics["rows_without_sketch"] = len(plan.rows) - known
        if self.planner.costs is not None:
            metrics["load_imbalance"] = plan.imbalance(self.planner.costs)
        self.last_order = schedule.plan.rows if self.planner.rule.follows_last_order else None
        progress.epoch, progress.metrics, self.paused = progress.epoch + 1, metrics, None
