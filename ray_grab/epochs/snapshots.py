"""A leader's state as flat arrays, and back: for an exact resume, or for a changed dataset."""

from copy import deepcopy
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from ..order.sketches import MISSING, Sketches
from ..order.steps import Batching, Plan
from ..sketch.bases import Arrays
from .leader import Leader, Paused, Progress
from .messages import Report, Snapshot
from .schedule import Schedule


def _under(prefix: str, arrays: Arrays) -> Arrays:
    return {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}


def _prefixed(prefix: str, arrays: Arrays) -> Arrays:
    return {prefix + key: array for key, array in arrays.items()}


def take(leader: Leader, schedule: Schedule | None, reports: list[Report]) -> Snapshot:
    """Between passes there is no schedule. The arrays are the leader's own: copy them before it goes on."""
    progress, paused = leader.progress, leader.paused
    if schedule is not None:
        steps = [report.step for report in reports]
        if len(set(steps)) > 1:
            raise RuntimeError(f"The ranks called state_dict() at steps {steps}. Call it at the same step on all.")
        paused = Paused(schedule.plan, schedule.batching, schedule.drawn, reports)
        progress = replace(progress, interval=progress.interval or reports[0].interval)
    header: dict[str, Any] = {"progress": asdict(progress), "stream_rows": leader.planner.stream_rows}
    arrays = _prefixed("bases/", leader.bases)
    index = np.int32 if leader.planner.count < 2**31 else np.int64
    if leader.table is not None:
        arrays |= _prefixed("sketches/", {name: np.asarray(a) for name, a in vars(leader.table).items()})
    if paused is not None:
        ranks = [{"step": r.step, "keeps_pace": r.keeps_pace, "fill": r.fill} for r in paused.reports]
        header["paused"] = {"batching": asdict(paused.batching), "drawn": paused.drawn, "ranks": ranks}
        arrays |= {"order": paused.plan.rows.astype(index), "sizes": paused.plan.sizes.astype(np.int32)}
        for rank, report in enumerate(paused.reports):
            arrays |= _prefixed(f"moments/{rank}/", report.moments)
    elif leader.last_order is not None:
        arrays["order"] = leader.last_order.astype(index)
    return Snapshot(header, arrays)


def _saved_table(snapshot: Snapshot) -> Sketches | None:
    arrays = _under("sketches/", snapshot.arrays)
    return Sketches(**arrays) if arrays else None


def _reset(leader: Leader, snapshot: Snapshot, progress: Progress) -> None:
    saved = _saved_table(snapshot)
    leader.progress, leader.paused, leader.last_order, leader.prepared = progress, None, None, None
    leader.bases = deepcopy(_under("bases/", snapshot.arrays))
    leader.table = None
    if saved is not None and leader.planner.rule.needs_sketches:
        leader.table = Sketches.missing(leader.allocate((leader.planner.count, saved.dim), np.int8))


def restore(leader: Leader, snapshot: Snapshot) -> None:
    header, arrays, saved = snapshot.header, snapshot.arrays, _saved_table(snapshot)
    _reset(leader, snapshot, Progress(**header["progress"]))
    if leader.table is not None and saved is not None:
        leader.table.put(slice(None), saved)
    # The size of a window follows the object store's, but the order must not change with the cluster.
    if leader.planner.stream_rows and header["stream_rows"]:
        leader.planner.stream_rows = header["stream_rows"]
    order = arrays["order"].astype(np.int64) if "order" in arrays else None
    if "paused" not in header:
        leader.last_order = order
        return
    assert order is not None
    plan, where = Plan(order, arrays["sizes"].astype(np.int64)), header["paused"]
    batching = Batching(**where["batching"])
    reports = [
        Report(**saved, moments=deepcopy(_under(f"moments/{rank}/", arrays)))
        for rank, saved in enumerate(where["ranks"])
    ]
    leader.paused = Paused(plan, batching, where["drawn"], reports)
    if leader.paused.step == len(plan.sizes):
        # Saved at an epoch's last step: the next pass is the next epoch, not an empty one.
        leader.close(leader.schedule(batching), reports)


def carry_over(leader: Leader, snapshot: Snapshot, old_rows: np.ndarray, old_count: int) -> dict[str, int]:
    """Start at epoch 0 with what was learned. `old_rows` has each row's place in the old dataset, or -1."""
    kept = np.flatnonzero(old_rows >= 0)
    saved = _saved_table(snapshot)
    _reset(leader, snapshot, Progress(version=snapshot.header["progress"]["version"] + 1))
    if leader.table is not None and saved is not None:
        for rows in np.array_split(kept, len(kept) // 16_384 + 1):
            leader.table.put(rows, saved.take(old_rows[rows]))
    if leader.planner.rule.follows_last_order and "order" in snapshot.arrays:
        new_rows = np.full(old_count, MISSING)
        new_rows[old_rows[kept]] = kept
        order = new_rows[snapshot.arrays["order"]]
        leader.last_order = order[order >= 0]
    return {"kept": len(kept), "added": len(old_rows) - len(kept), "dropped": old_count - len(kept)}
