"""One epoch's plan while it is being made and followed."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from ..order.steps import Batching, Plan


class Schedule:
    """`done` holds the steps that were taken before a resume; `windows` yields the others."""

    def __init__(self, batching: Batching, drawn: int, windows: Iterator[Plan], done: Plan | None = None) -> None:
        self.batching, self.drawn = batching, drawn
        self.first_step = 0 if done is None else len(done.sizes)
        self._plans = [] if done is None else [done]
        self._windows = windows

    def made(self) -> "Schedule":
        """The same schedule, which must be new, with all its windows planned."""
        return Schedule(self.batching, self.drawn, iter(list(self._windows)))

    def unfold(self) -> Iterator[tuple[Plan, int]]:
        """Each window that has not been planned yet, with its position in the epoch's order."""
        start = sum(len(plan.rows) for plan in self._plans)
        for plan in self._windows:
            self._plans.append(plan)
            yield plan, start
            start += len(plan.rows)

    @cached_property
    def plan(self) -> Plan:
        return Plan.join([*self._plans, *self._windows])

    @cached_property
    def final_visits(self) -> np.ndarray:
        """For each position, whether its row does not come again in this epoch."""
        rows = self.plan.rows
        final = np.zeros(len(rows), bool)
        final[len(rows) - 1 - np.unique(rows[::-1], return_index=True)[1]] = True
        return final
