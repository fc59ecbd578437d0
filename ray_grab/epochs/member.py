"""One rank's side of a pass: it notes what was delivered, and sends out the rows' sketches."""

import warnings
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from ..order.sketches import MAX_DIM, Sketches
from ..order.steps import spans
from ..sketch.ledger import Ledger
from ..sketch.sketcher import Sketcher
from ..sketch.watcher import Watcher
from .messages import Briefing, Report

_SEND_VALUES = 2**20

Vectors = list[tuple[np.ndarray, np.ndarray]]  # positions in the epoch's order, and a vector for each


def encode(parts: Vectors) -> tuple[np.ndarray, Sketches]:
    positions, vectors = zip(*parts, strict=True)
    # Large parts are encoded where they lie, and small ones together.
    blocks = vectors if vectors[0].size > 2**14 else [np.concatenate(vectors)]
    return np.concatenate(positions), Sketches.join([Sketches.encode(block) for block in blocks])


class Member:
    """`send` gets the sketches in bulk."""

    def __init__(self, seed: int, wanted: bool, send: Callable[[Vectors], None], counted: bool = False) -> None:
        self._seed, self._wanted, self._send, self._counted = seed, wanted, send, counted
        self.watcher: Watcher | None = None
        self.briefing: Briefing | None = None
        self.ledger = Ledger()
        self._dim: int | None = None
        self._copying: deque[tuple[np.ndarray, torch.Tensor, Any]] = deque()
        self._ready: Vectors = []
        self._ready_values = 0
        self._reported = -1  # the last step that the user gave sketches for
        self._sketched = False
        self._peeks = 0

    @property
    def watching(self) -> bool:
        return self.watcher is not None and self.watcher.attached

    @property
    def counts(self) -> bool:
        """Whether the pass is an epoch, and not a peek at its first batch."""
        ledger = self.ledger
        several = len(ledger.batches) > 1 and not self._counted
        return several or ledger.exhausted or ledger.trained or self._reported >= 0

    def watch(self, watcher: Watcher) -> None:
        if self.watcher is not None:
            self.watcher.remove()
        self.watcher = watcher
        if not self._wanted:
            watcher.remove()
        if self.briefing is not None:
            self._start_watcher(self.briefing)

    def _start_watcher(self, briefing: Briefing) -> None:
        assert self.watcher is not None
        dim = self.watcher.dim or briefing.dim or briefing.default_dim
        if self.watching:
            self._check_dim(dim)
        every = briefing.sample_every
        sampled = range(-briefing.step % every, 2**62, every) if every else range(0)
        sketcher = Sketcher(briefing.bases, self._seed, self.watcher.slots, dim, briefing.moments, briefing.fill)
        self.watcher.start(self.ledger, sketcher, briefing.fresh, sampled)

    def begin(self, briefing: Briefing) -> None:
        self._peeks = self._peeks + 1 if self.briefing is not None and self.ledger.batches else 0
        if self._peeks == 3:
            warnings.warn(
                "Three passes in a row ended at their first batch, with no gradient seen. Each was taken for a "
                "peek, and got the same batch. To take one batch at a time, keep one iterator.",
                stacklevel=4,
            )
        self.briefing, self.ledger = briefing, Ledger(self._counted, briefing.keeps_pace)
        self._dim, self._reported, self._sketched = briefing.dim, -1, briefing.step > 0
        if self.watcher is not None:
            self._start_watcher(briefing)

    def deliver(self, position: int, rows: int, batch: Any) -> None:
        if self.watcher is not None and not self._counted and self.watcher.sketcher.is_full(rows):
            self._drain()
        self.ledger.deliver(position, rows, batch if self.watching else None)

    def advance(self) -> None:
        """The loop says that it is done with a batch."""
        self.ledger.advance()
        if self.watcher is not None and self.watcher.sketcher.is_full(self.ledger.batches[0][1]):
            self._drain()

    def report_sketches(self, sketches: ArrayLike | torch.Tensor) -> None:
        step = len(self.ledger.batches) - 1
        if self.watching:
            raise RuntimeError("This shard watches a model already. Use watch() or report_sketches(), not both.")
        if self.briefing is None or step == self._reported:
            raise RuntimeError("Call report_sketches() once for each batch, before taking the next one.")
        if isinstance(sketches, torch.Tensor):
            sketches = sketches.detach().float().cpu().numpy()
        with np.errstate(over="ignore"):
            vectors = np.array(sketches, dtype=np.float32)
        position, rows = self.ledger.batches[step]
        if vectors.ndim != 2 or len(vectors) != rows or not 0 < vectors.shape[1] <= MAX_DIM:
            raise ValueError(
                f"Sketches for this batch must have the shape [{rows}, dim], with dim from 1 to {MAX_DIM}, "
                f"got {list(vectors.shape)}. Give one short vector for each row."
            )
        self._check_dim(vectors.shape[1])
        self._reported = step
        if self._wanted:
            self._queue(np.arange(position, position + rows), vectors)

    def _check_dim(self, dim: int) -> None:
        if self._dim not in (None, dim):
            raise ValueError(f"Sketches had {self._dim} coordinates so far, and now {dim}. Keep to one number.")
        self._dim = dim

    def _drain(self, wait: bool = False) -> None:
        claims, sketches = self.watcher.sketcher.drain() if self.watcher is not None else ([], None)
        if sketches is not None:
            starts, sizes = np.array(self.ledger.settle(claims)), np.array([claim.rows for claim in claims])
            positions = np.where(np.repeat(starts, sizes) < 0, -1, spans(starts, sizes))
            copy = sketches.to("cpu", non_blocking=sketches.is_cuda)
            copied = torch.cuda.current_stream(sketches.device).record_event() if sketches.is_cuda else None
            self._copying.append((positions, copy, copied))
        while self._copying:
            positions, copy, copied = self._copying[0]
            if copied is not None and not copied.query():
                if not wait:
                    break
                copied.synchronize()
            self._copying.popleft()
            self._queue(*_one_for_each(positions, copy.numpy()))

    def _queue(self, positions: np.ndarray, vectors: np.ndarray) -> None:
        if len(positions):
            self._sketched = self._sketched or bool(np.isfinite(vectors).all(axis=1).any())
            self._ready.append((positions, vectors))
            self._ready_values += vectors.size
        if self._ready_values >= _SEND_VALUES:
            self._flush()

    def _flush(self) -> None:
        if self._ready:
            self._send(self._ready)
        self._ready, self._ready_values = [], 0

    def report(self) -> Report:
        """Send all sketches so far, and say where this rank is."""
        assert self.briefing is not None
        self._drain(wait=True)
        self._flush()
        watcher, ledger = self.watcher, self.ledger
        return Report(
            step=self.briefing.step + ledger.consumed,
            trusted=ledger.trusted,
            keeps_pace=ledger.keeps_pace,
            fill=watcher.sketcher.fill if watcher else 0,
            interval=watcher.interval() if watcher else None,
            moments=watcher.sketcher.moments() if watcher else self.briefing.moments,
        )

    def finish(self) -> Report:
        report, briefing = self.report(), self.briefing
        assert briefing is not None
        self.leave()
        if not report.trusted:
            warnings.warn(
                "This epoch's sketches were dropped, because it is not certain which batch each gradient came "
                "from: the loop skipped its first batch, or read ahead and then skipped or stopped. "
                + (
                    "Call step() once for every batch, skipped ones too, and finish the pass."
                    if self._counted
                    else "Pass a tensor of the batch to the model unchanged, and convert it inside the model."
                ),
                stacklevel=2,
            )
        elif self._wanted and briefing.fresh and not self._sketched and (briefing.dim is None or self.ledger.trained):
            warnings.warn(
                f"Epoch {briefing.epoch} gave no usable sketch, so the order gains nothing from it. "
                + (
                    "The watched layers need finite gradients, from one forward pass on each batch, with the "
                    "batch on their first axis (or batch_first=False)."
                    if self.watching
                    else "Call shard.watch(model) before the loop or shard.report_sketches() inside it, or "
                    "ask for balance='random'."
                ),
                stacklevel=2,
            )
        return report

    def leave(self) -> None:
        """Forget the pass, and all that was not sent."""
        self.briefing = None
        self._copying.clear()
        self._ready, self._ready_values = [], 0
        if self.watcher is not None:
            self.watcher.stop()


def _one_for_each(positions: np.ndarray, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Drop unclaimed rows, and sum those that went through the model more than once."""
    if positions[0] >= 0 and (np.diff(positions) > 0).all():
        return positions, vectors
    unique, inverse = np.unique(positions, return_inverse=True)
    sums = np.zeros((len(unique), vectors.shape[1]), np.float32)
    np.add.at(sums, inverse, vectors)
    return unique[unique >= 0], sums[unique >= 0]
