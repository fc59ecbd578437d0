"""Sketches from the batch gradient alone, for rows that move a whole batch at a time."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from ..order.sketches import MAX_DIM
from .rigging import Registration
from .watcher import Watcher

_MAX_VALUES = 2**16  # read from one parameter's gradient


class BatchWatcher(Watcher):
    """Needs no layer rule. Every row of a batch gets the batch's mean gradient, folded with random signs."""

    @property
    def useful_dim(self) -> int:
        return MAX_DIM

    def next_step(self) -> None:
        """The hooks stay on: a parameter that is frozen meanwhile would refuse a new one."""

    def _hooks(self, layers: Iterable[str | nn.Module] | str | None) -> dict[int, list[Registration]]:
        if layers is not None:
            raise ValueError("With order_level equal to batch_size all parameters are read: leave out layers.")
        parameters = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        if not parameters:
            raise ValueError("The model has no trainable parameter, so there is no gradient to balance.")
        self._every = self._every or 1
        self._signs: dict[int, Tensor] = {}
        return {0: [partial(each.register_hook, partial(self._on_gradient, i)) for i, each in enumerate(parameters)]}

    @torch.no_grad()
    def _on_gradient(self, index: int, grad: Tensor) -> None:
        forward = self._forwards.current if self._forwards else None
        if forward is None or grad.is_sparse or not self._open(forward, grad) or forward.entry is None:
            return
        dim = self.sketcher.dim
        values = grad.flatten()[:: -(-grad.numel() // _MAX_VALUES)]
        start = index * 37 % dim
        values = nn.functional.pad(values.float(), (start, -(start + len(values)) % dim))
        if index not in self._signs:
            signs = np.random.default_rng(index).choice(np.array([-1, 1], np.float32), len(values))
            self._signs[index] = torch.from_numpy(signs).to(grad.device, non_blocking=True)
        folded = (values * self._signs[index]).view(-1, dim).sum(0) / forward.claim.rows
        forward.entry.projected = [(slice(None), sum((part for _, part in forward.entry.projected), folded))]
