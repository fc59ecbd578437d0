"""Which of the hooked weights a pass sketches."""

from collections.abc import Callable

import torch

from .bases import Arrays


class Roster:
    """A `favourite` slot is sketched alone if the first step shows that it works. Till then the others stand by."""

    def __init__(self, slots: int, favourite: int | None, bases: Arrays) -> None:
        self._all = frozenset(range(slots))
        self._standby: list[Callable[[], object]] = []
        # Bases for other slots mean that the run has been sketching those.
        self._on_trial = favourite is not None and all(key.startswith(f"{favourite}.") for key in bases)
        self._active = frozenset({favourite}) if self._on_trial else self._all
        self.hooked = self._all

    def offer(self, slot: int, take: Callable[[], bool]) -> None:
        """`take` sketches one call of a layer, and says whether it could."""
        if slot not in self._active:
            if self._on_trial:
                self._standby.append(take)
        elif take() and self._on_trial:
            self._on_trial, self._standby, self.hooked = False, [], self._all & self._active

    def end_step(self) -> None:
        if self._standby:
            standby, self._standby, self._on_trial, self._active = self._standby, [], False, self._all
            with torch.no_grad():
                for take in standby:
                    take()
