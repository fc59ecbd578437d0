"""Takes the factors of each step: into tiles, and into the moments for the next bases."""

from typing import cast

import torch
from torch import Tensor

from .bases import Arrays
from .factors import Factors
from .forwards import Forward
from .projection import Projection
from .tile import TILE_ROWS, Entry, Tile

_MAX_WAITING_LENGTH = 2048
_MAX_WAITING_CALLS = 16


class Sketcher:
    """Sketches on one version of the bases."""

    def __init__(self, bases: Arrays, seed: int, slots: int, dim: int, moments: Arrays, fill: int) -> None:
        self.bases, self._seed = bases, seed
        self._slots, self.dim = slots, dim
        self._projections: dict[int, Projection] = {}
        self._moments = {key: torch.from_numpy(array.copy()) for key, array in moments.items()}
        self._tiles: list[Tile] = []
        self._admitted: list[Forward] = []
        self._samples: list[tuple[int, Factors, Tensor | float, torch.device]] = []
        self.fill = fill

    def admit(self, forward: Forward, device: torch.device) -> None:
        """Give a forward pass's rows their places."""
        if self.fill + forward.claim.rows > TILE_ROWS:
            self.fill = 0
        if not self.fill or not self._tiles:
            self._tiles.append(Tile(self.fill, self.dim, device, self._projections))
        forward.entry = Entry(forward.claim, forward.scale)
        self._tiles[-1].entries.append(forward.entry)
        self._admitted.append(forward)
        self.fill += forward.claim.rows

    def is_full(self, next_rows: int) -> bool:
        return len(self._tiles) > (self.fill + next_rows <= TILE_ROWS)

    def _projection(self, slot: int, factors: Factors, device: torch.device) -> Projection | None:
        lengths = factors.left.shape[-1], factors.right.shape[-1]
        if slot not in self._projections:
            self._projections[slot] = Projection(self.bases, self._seed, slot, self._slots, self.dim, lengths, device)
        return self._projections[slot] if self._projections[slot].lengths == lengths else None

    def add(self, entry: Entry, slot: int, factors: Factors, device: torch.device) -> None:
        """`factors` have the rows on their first axis."""
        projection = self._projection(slot, factors, device)
        if projection is None or projection.columns is None:
            return
        if _can_wait(factors, projection) and len(entry.waiting) < _MAX_WAITING_CALLS:
            call = 0
            while (slot, factors.bias, call) in entry.waiting:
                call += 1
            entry.waiting[slot, factors.bias, call] = _own(factors)
        else:
            with _plain(device):
                entry.projected.append((projection.columns, projection.sketch(factors)))

    def sample(self, forward: Forward, slot: int, factors: Factors, device: torch.device) -> None:
        projection = self._projection(slot, factors, device)
        if projection is None:
            return
        # Between two steps the processor's caches are cold, and these small operations take several times as long.
        waits = _can_wait(factors, projection)
        self._samples.append((slot, _own(factors) if waits else factors, forward.scale, device))
        if not waits or len(self._samples) * forward.claim.rows >= TILE_ROWS:
            self._add_up_samples()

    def _add_up_samples(self) -> None:
        samples, self._samples = self._samples, []
        for slot, factors, scale, device in samples:
            with _plain(device):
                for name, term in self._projections[slot].moments(factors, scale).items():
                    before = self._moments.get(f"{slot}.{name}")
                    total = term if before is None else before.to(device, non_blocking=True) + term
                    self._moments[f"{slot}.{name}"] = total

    def moments(self) -> Arrays:
        self._add_up_samples()
        return {key: moment.cpu().numpy() for key, moment in self._moments.items()}

    def drain(self) -> list[Tile]:
        """The tiles since the last call. Gradients that come later leave them alone."""
        for forward in self._admitted:
            forward.entry = None
        tiles, self._tiles, self._admitted = self._tiles, [], []
        return tiles


def _can_wait(factors: Factors, projection: Projection) -> bool:
    """Whether the factors are one short vector each for a row, and so cheap to keep."""
    flat = isinstance(factors.left, Tensor) and isinstance(factors.right, Tensor) and factors.left.ndim == 2
    return flat and sum(projection.lengths) <= _MAX_WAITING_LENGTH


def _own(factors: Factors) -> Factors:
    """The loop may overwrite a model's input after the step, and a view would keep all of its base alive."""
    inputs = cast(Tensor, factors.right)
    inputs = inputs.clone() if inputs.grad_fn is None or inputs._base is not None else inputs.detach()
    return Factors(factors.left, inputs, factors.bias)


def _plain(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, enabled=False)
