"""Undoing what the loop multiplied a row's loss by."""

import gc

import torch
from torch import Tensor
from torch.amp import GradScaler


class Unscaler:
    def __init__(self, reduction: str, scaler: GradScaler | None) -> None:
        if reduction not in ("mean", "sum"):
            raise ValueError(f"reduction must be 'mean' or 'sum', got {reduction!r}.")
        self._mean, self._scaler, self._searched = reduction == "mean", scaler, scaler is not None

    def factor(self, rows: int, grad: Tensor) -> Tensor | float:
        if grad.dtype == torch.float16 and not self._searched:
            # Frameworks keep their scaler to themselves, and it leaves no trace on a gradient.
            kinds = [GradScaler, *GradScaler.__subclasses__()]
            found = [x for x in gc.get_referrers(*kinds) if type(x) in kinds and x.is_enabled()]
            self._scaler, self._searched = found[0] if len(found) == 1 else None, True
        factor = float(rows) if self._mean else 1.0
        if self._scaler is None:
            return factor
        # Unlike get_scale(), this does not wait for the device.
        return factor / self._scaler.scale(torch.ones((), device=grad.device))
