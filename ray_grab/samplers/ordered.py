"""Gradient-balanced order for a map-style dataset."""

import copy
import logging
from collections.abc import Iterator, Sized
from dataclasses import asdict
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import Sampler

from ..epochs import snapshots
from ..epochs.lane import Lane
from ..epochs.leader import NO_METRICS, Leader
from ..epochs.member import Member
from ..epochs.messages import STATE_TIMEOUT_S, TIMEOUT_S, Briefing, Report, Snapshot
from ..epochs.outbox import encode
from ..epochs.schedule import Schedule
from ..epochs.state import State, seal, unseal
from ..order.checks import positive, whole
from ..order.planner import Planner
from ..order.rules import MeanBalance, PairBalance, Rule, TreeBalance
from ..order.sketches import Sketches
from ..order.steps import Batching, Shard
from ..order.window import warm_up
from ..sketch.batch_watcher import BatchWatcher
from ..sketch.watcher import Watcher
from .group import Group, length

logger = logging.getLogger("ray_grab")

_Sent = list[tuple[np.ndarray, Sketches]]


def _rule(balance_type: str, prob_balance: bool) -> Rule:
    if balance_type == "pair_balance":
        return PairBalance(bool(prob_balance))
    if balance_type == "mean_balance":
        return MeanBalance(bool(prob_balance))
    if balance_type != "tree_balance":
        raise ValueError(
            f"Unknown balance_type {balance_type!r}. Use 'tree_balance', 'pair_balance' or 'mean_balance'."
        )
    if prob_balance:
        raise ValueError("prob_balance needs balance_type='pair_balance' or 'mean_balance'.")
    return TreeBalance()


class OrderedSampler(Sampler[list[int]]):
    """A batch sampler: pass it as `DataLoader(batch_sampler=...)` and call `step()` after each backward.

    If a process group exists, all ranks make one together, and each gets its shard of one order.

    Args:
        data_source: A map-style dataset.
        batch_size: Rows in a batch of one rank.
        order_level: Rows that move as one unit. At `batch_size`, only the batch gradient is read.
        drop_last: Leave out the rows of a short last step. They differ from epoch to epoch.
        init_order_random: Whether the first epoch is shuffled.
        model: The model to watch. It is not wrapped or copied.
        lossfunc: Kept as `.lossfunc`. Its `reduction` is noted.
        debug: Log `metrics()` after each epoch, as a warning of the `ray_grab` logger.
        balance_type: `"tree_balance"`, `"pair_balance"` or `"mean_balance"`.
        prob_balance: Probabilistic signs, for the last two.
        seed: Of the order.
        timeout_s: How long a rank waits for the others.
        watch_options: As for `OrderedShard.watch`.
    """

    def __init__(
        self,
        data_source: Sized,
        batch_size: int = 1,
        order_level: int = 1,
        drop_last: bool = False,
        init_order_random: bool = True,
        model: nn.Module | None = None,
        lossfunc: Any = None,
        debug: bool = False,
        balance_type: str = "tree_balance",
        prob_balance: bool = False,
        seed: int = 0,
        *,
        timeout_s: float = TIMEOUT_S,
        **watch_options: Any,
    ) -> None:
        count, rule = length(data_source), _rule(balance_type, prob_balance)
        self.batch_size, seed = whole("batch_size", batch_size), whole("seed", seed, 0)
        if self.batch_size % whole("order_level", order_level):
            raise ValueError(f"order_level must divide batch_size, got {order_level} and {batch_size}.")
        if not isinstance(model, nn.Module):
            raise ValueError("OrderedSampler balances a model's gradients: pass it as model=...")
        self.data_source, self.model, self.lossfunc, self._debug = data_source, model, lossfunc, debug
        self._group = Group(positive("timeout_s", timeout_s))
        self._batching = Batching(self._group.size, batch_size, drop_last)
        self._steps = -(-self._batching.usable(count) // (self._group.size * self.batch_size))
        planner = Planner(count, rule, seed, unit_rows=int(order_level), shuffle_first=bool(init_order_random))
        self._identity = {
            "kind": "OrderedSampler",
            "rows": count,
            "seed": seed,
            "balance": [balance_type, asdict(rule)],
            "order_level": planner.unit_rows,
            "init_order_random": planner.shuffle_first,
        }
        self._leader = Leader(planner)  # only rank 0's is used
        self._schedule: Schedule | None = None
        self._ahead = Lane("planner", backlog=1)
        self._sent: _Sent = []
        self._member = Member(seed, True, lambda parts: self._sent.append(encode(parts)), counted=True)
        if getattr(lossfunc, "reduction", None) == "sum":
            watch_options.setdefault("reduction", "sum")
        self.watcher = (BatchWatcher if order_level == batch_size > 1 else Watcher)(model, **watch_options)
        self._member.watch(self.watcher)
        self._epoch, self._metrics = 0, dict(NO_METRICS)
        self._next: tuple[Briefing, Shard] | None = None
        self._passes = 0

    @property
    def epoch(self) -> int:
        """The epoch that the next batch belongs to, from 0."""
        return self._epoch + self._is_complete()

    def __len__(self) -> int:
        return self._steps if self._next is None or self._is_complete() else len(self._next[1].positions)

    def __iter__(self) -> Iterator[list[int]]:
        if self._next is None or self._in_epoch():
            self._turn()
        assert self._next is not None
        briefing, shard = self._next
        self._member.begin(briefing)
        self._passes = this = self._passes + 1
        cuts = shard.cuts.tolist()
        for position, start, stop in zip(shard.positions.tolist(), cuts, cuts[1:], strict=False):
            self._member.deliver(position, stop - start, None)
            yield shard.rows[start:stop].tolist()
            if self._passes != this:
                raise RuntimeError("A newer pass over this sampler has begun. Use one iterator at a time.")
        self._member.ledger.exhausted = True

    def step(self) -> None:
        """Say that the loop is done with a batch. Call it once for each, skipped ones too."""
        ledger = self._member.ledger
        if self._member.briefing is None or not ledger.batches or ledger.current() >= len(ledger.batches):
            raise RuntimeError("step() was called with no batch outstanding. Call it once for each batch.")
        self._member.advance()

    def metrics(self) -> dict[str, float]:
        """Figures of the last finished epoch. Between epochs, every rank must call it."""
        if self._is_complete():
            self._turn()
        return dict(self._metrics)

    def state_dict(self) -> State:
        """The state after the last `step()`. Every rank must call it at the same step."""

        def answer(values: list[tuple[_Sent, Report | None]]) -> list[Snapshot]:
            reports = self._record(values)
            snapshot = snapshots.take(self._leader, self._schedule if reports else None, reports)
            return [copy.deepcopy(snapshot)] * len(values)

        report = self._member.report() if self._in_epoch() else None
        snapshot = self._group.ask("state_dict()", (self._take_sent(), report), answer, STATE_TIMEOUT_S)
        return seal(snapshot, self._identity)

    def load_state_dict(self, state: State) -> None:
        """Go on from a saved state, on any number of ranks. Every rank must call it."""
        snapshot = unseal(state, self._identity)

        def answer(values: list[None]) -> list[Any]:
            self._ahead.settle()
            snapshots.restore(self._leader, snapshot)
            return self._plan()

        self._adopt(self._group.ask("load_state_dict()", None, answer, STATE_TIMEOUT_S))
        self._member.leave()
        self._sent, self._passes = [], self._passes + 1

    def _in_epoch(self) -> bool:
        return self._member.briefing is not None and self._member.counts

    def _is_complete(self) -> bool:
        steps = self._next and len(self._next[1].positions)
        return self._in_epoch() and self._member.ledger.consumed == steps

    def _take_sent(self) -> _Sent:
        sent, self._sent = self._sent, []
        return sent

    def _turn(self) -> None:
        """Close the epoch that is under way, if any, and get the next one's order."""

        def answer(values: list[tuple[_Sent, Report | None]]) -> list[Any]:
            reports = self._record(values)
            if reports and self._schedule is not None:
                self._leader.close(self._schedule, reports)
                if self._debug:
                    logger.warning("Epoch %d: %s", self._epoch, self._leader.progress.metrics)
            return self._plan()

        report = self._member.finish() if self._in_epoch() else None
        call = f"iter() or metrics() after epoch {self._epoch}" if report else "iter()"
        self._adopt(self._group.ask(f"{call} with {self._batching}", (self._take_sent(), report), answer))

    def _record(self, values: list[tuple[_Sent, Report | None]]) -> list[Report]:
        self._ahead.settle()
        for sent, _ in values:
            for positions, sketches in sent:
                assert self._schedule is not None
                self._leader.record(self._schedule, positions, sketches)
        return [report for _, report in values if report is not None]

    def _plan(self) -> list[Any]:
        self._schedule = schedule = self._leader.schedule(self._batching)
        rest = schedule.plan.after(schedule.first_step)
        start = len(schedule.plan.rows) - len(rest.rows)
        if self._leader.table is not None:
            # A loader's worker, forked while the other thread loads Numba, would inherit its locks held.
            warm_up(self._leader.planner.rule)
        self._ahead.post(self._leader.prepare, schedule)
        return [
            (self._leader.briefing(schedule, rank), rest.shard(rank, start), self._leader.progress.metrics)
            for rank in range(self._group.size)
        ]

    def _adopt(self, answer: tuple[Briefing, Shard, dict[str, float]]) -> None:
        briefing, shard, self._metrics = answer
        self._epoch, self._next = briefing.epoch, (briefing, shard)
