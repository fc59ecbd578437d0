"""Turns the factors of many steps into sketches, in few large products."""

from itertools import compress

import numpy as np
import torch
from torch import Tensor

from .bases import Arrays
from .factors import Factors
from .forwards import Forward
from .ledger import Claim
from .projection import Projection

# A product's rounding depends on its shape and on a row's place in it, and a sketch must not depend on where
# a checkpoint fell. So tiles have one size, and rows keep their places if a tile is finished in two parts.
TILE_ROWS = 512
_MAX_WAITING_LENGTH = 4096
_MAX_WAITING_CALLS = 16


class Sketcher:
    """Sketches on one version of the bases."""

    def __init__(self, bases: Arrays, seed: int, slots: int, dim: int, moments: Arrays, fill: int) -> None:
        self._settings = bases, seed
        self._slots, self.dim = slots, dim
        self._projections: dict[int, Projection] = {}
        self._moments = {key: torch.from_numpy(array.copy()) for key, array in moments.items()}
        self._tiles: list[tuple[int, torch.device, list[Forward]]] = []  # each from its first free place
        self.fill = fill

    def admit(self, forward: Forward, device: torch.device) -> None:
        """Give a forward pass's rows their places."""
        if self.fill + forward.claim.rows > TILE_ROWS:
            self.fill = 0
        if not self.fill or not self._tiles:
            self._tiles.append((self.fill, device, []))
        self._tiles[-1][2].append(forward)
        self.fill += forward.claim.rows

    def is_full(self, next_rows: int) -> bool:
        return len(self._tiles) > (self.fill + next_rows <= TILE_ROWS)

    def _projection(self, slot: int, factors: Factors, device: torch.device) -> Projection | None:
        lengths = factors.left.shape[-1], factors.right.shape[-1]
        if slot not in self._projections:
            self._projections[slot] = Projection(*self._settings, slot, self._slots, self.dim, lengths, device)
        return self._projections[slot] if self._projections[slot].lengths == lengths else None

    def add(self, forward: Forward, slot: int, factors: Factors, device: torch.device) -> None:
        """`factors` have the rows on their first axis."""
        projection = self._projection(slot, factors, device)
        if projection is None or projection.columns is None:
            return
        left, right, bias, _ = factors
        if (
            isinstance(left, Tensor)
            and isinstance(right, Tensor)
            and left.ndim == 2
            and sum(projection.lengths) <= _MAX_WAITING_LENGTH
            and len(forward.waiting) < _MAX_WAITING_CALLS
        ):
            call = 0
            while (slot, bias, call) in forward.waiting:
                call += 1
            forward.waiting[slot, bias, call] = Factors(left, _own(right), bias)
        else:
            with _plain(device):
                forward.projected.append((projection.columns, projection.sketch(factors)))

    def sample(self, forward: Forward, slot: int, factors: Factors, device: torch.device) -> None:
        projection = self._projection(slot, factors, device)
        if projection is not None:
            with _plain(device):
                for name, term in projection.moments(factors, forward.scale).items():
                    before = self._moments.get(f"{slot}.{name}")
                    total = term if before is None else before.to(device, non_blocking=True) + term
                    self._moments[f"{slot}.{name}"] = total

    def moments(self) -> Arrays:
        return {key: moment.cpu().numpy() for key, moment in self._moments.items()}

    def drain(self) -> tuple[list[Claim], Tensor | None]:
        """The forward passes that have been sketched since the last call, and their rows' sketches."""
        claims: list[Claim] = []
        sketches: list[Tensor] = []
        for start, device, forwards in self._tiles:
            with _plain(device):
                tile = self._finish(start, device, forwards)
            usable = [bool(forward.waiting or forward.projected) for forward in forwards]
            parts = [tile] if all(usable) else compress(tile.split([f.claim.rows for f in forwards]), usable)
            sketches.extend(parts)
            claims.extend(forward.claim for forward in compress(forwards, usable))
            for forward in forwards:
                forward.waiting, forward.projected = {}, []
        self._tiles = []
        return claims, torch.cat(sketches) if len(sketches) > 1 else next(iter(sketches), None)

    def _finish(self, start: int, device: torch.device, forwards: list[Forward]) -> Tensor:
        sizes = [forward.claim.rows for forward in forwards]
        stop = start + sum(sizes)
        padding = max(TILE_ROWS - stop, 0)
        tile = torch.zeros(stop + padding, self.dim, dtype=torch.float32, device=device)
        for key in sorted({key for forward in forwards for key in forward.waiting}):
            projection = self._projections[key[0]]
            found = [None, *(forward.waiting.get(key) for forward in forwards), None]
            left, right = (_join(found, side, [start, *sizes, padding]) for side in (0, 1))
            tile[:, projection.columns].add_(projection.sketch(Factors(left, right, key[1])).to(device))
        sketches, row = tile[start:stop], 0
        for forward, size in zip(forwards, sizes, strict=True):
            for columns, part in forward.projected:
                sketches[row : row + size, columns].add_(part.to(device))
            row += size
        scales = [forward.scale for forward in forwards]
        if any(isinstance(scale, Tensor) for scale in scales):
            spread = torch.cat(
                [
                    (s if isinstance(s, Tensor) else tile.new_full((), s)).expand(n)
                    for n, s in zip(sizes, scales, strict=True)
                ]
            )
        else:
            spread = torch.from_numpy(np.repeat(np.array(scales, np.float32), sizes))
        return sketches.mul_(spread.to(device, non_blocking=True)[:, None])


def _own(inputs: Tensor) -> Tensor:
    """The loop may overwrite a model's input after the step, and a view would keep all of its base alive."""
    return inputs.clone() if inputs.grad_fn is None or inputs._base is not None else inputs.detach()


def _plain(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, enabled=False)


def _join(found: list[Factors | None], side: int, sizes: list[int]) -> Tensor:
    """One side of all factors, with zeros for the forwards that lack it and for the padding."""
    parts: list = [None if factors is None else factors[side] for factors in found]
    like = next(part for part in parts if part is not None)
    zero = like.new_zeros(())
    filled = [zero.expand(n, like.shape[1]) if p is None else p for p, n in zip(parts, sizes, strict=True) if n]
    return torch.cat(filled).float()
