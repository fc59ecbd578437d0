"""One rank's side of a pass: it notes what was delivered, and sends out the rows' sketches."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from ..order.sketches import MAX_DIM
from ..sketch.ledger import Ledger
from ..sketch.sketcher import Sketcher
from ..sketch.watcher import Watcher
from .messages import Briefing, Report
from .outbox import Outbox, Vectors

_UNCERTAIN = (
    "This epoch's sketches were dropped, because it is not certain which batch each gradient came from: "
    "the loop skipped its first batch, or read ahead and then skipped or stopped. "
)
_CALL_STEP = "Call step() once for every batch, skipped ones too, and finish the pass."
_PASS_UNCHANGED = "Pass a tensor of the batch to the model unchanged, and convert it inside the model."
_CHECK_LAYERS = (
    "The watched layers need finite gradients, from one forward pass on each batch, with the batch on their "
    "first axis (or batch_first=False)."
)
_GIVE_SKETCHES = (
    "Call shard.watch(model) before the loop or shard.report_sketches() inside it, or ask for balance='random'."
)


class Member:
    """`send` gets the sketches in bulk, on any thread."""

    def __init__(self, seed: int, wanted: bool, send: Callable[[Vectors], None], counted: bool = False) -> None:
        self._seed, self._wanted, self._counted = seed, wanted, counted
        self.watcher: Watcher | None = None
        self.briefing: Briefing | None = None
        self.ledger = Ledger()
        self._dim: int | None = None
        self._outbox = Outbox(send)
        self._reported = -1  # the last step that the user gave sketches for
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
        dim = self.watcher.dim or briefing.dim or min(briefing.default_dim, self.watcher.useful_dim)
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
        self._dim, self._reported, self._outbox.usable = briefing.dim, -1, briefing.step > 0
        if self.watcher is not None:
            self._start_watcher(briefing)

    def deliver(self, position: int, rows: int, batch: Any) -> None:
        if self.watcher is not None and not self._counted and self.watcher.sketcher.is_full(rows):
            self._drain()
        self.ledger.deliver(position, rows, batch if self.watching else None)
        if self.watcher is not None:
            self.watcher.next_step()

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
            self._outbox.add_vectors(np.arange(position, position + rows), vectors)

    def _check_dim(self, dim: int) -> None:
        if self._dim not in (None, dim):
            raise ValueError(f"Sketches had {self._dim} coordinates so far, and now {dim}. Keep to one number.")
        self._dim = dim

    def _drain(self) -> None:
        if self.watcher is None:
            return
        self.watcher.next_step()
        tiles = self.watcher.sketcher.drain()
        entries = [entry for tile in tiles for entry in tile.entries]
        claims = [entry.claim for entry in entries if entry.usable]
        if claims:
            starts = iter(self.ledger.settle(claims))
            self._outbox.add_tiles(tiles, [next(starts) if entry.usable else -1 for entry in entries])

    def report(self) -> Report:
        """Send all sketches so far, and say where this rank is."""
        assert self.briefing is not None
        self._drain()
        self._outbox.flush()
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
        # A pass without training is no fault once there are sketches.
        expected = self._wanted and briefing.fresh and (briefing.dim is None or self.ledger.trained)
        if not report.trusted:
            warnings.warn(_UNCERTAIN + (_CALL_STEP if self._counted else _PASS_UNCHANGED), stacklevel=2)
        elif expected and not self._outbox.usable:
            problem = f"Epoch {briefing.epoch} gave no usable sketch, so the order gains nothing from it. "
            warnings.warn(problem + (_CHECK_LAYERS if self.watching else _GIVE_SKETCHES), stacklevel=2)
        return report

    def settle(self) -> None:
        """Wait until no other thread can call `send`."""
        self._outbox.settle()

    def leave(self) -> None:
        """Forget the pass, and all that was not sent."""
        self.briefing = None
        self._outbox.clear()
        if self.watcher is not None:
            self.watcher.stop()
