"""Sketches from the batch gradient alone, for rows that move a whole batch at a time."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from .watcher import Watcher

_MAX_VALUES = 2**16  # read from one parameter's gradient


class BatchWatcher(Watcher):
    """Needs no layer rule. Every row of a batch gets the batch's mean gradient, folded with random signs."""

    def _attach(self, layers: Iterable[str | nn.Module] | str | None) -> int:
        if layers is not None:
            raise ValueError("With order_level equal to batch_size all parameters are read: leave out layers.")
        parameters = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        if not parameters:
            raise ValueError("The model has no trainable parameter, so there is no gradient to balance.")
        self._every = self._every or 1
        self._signs: dict[int, Tensor] = {}
        for index, parameter in enumerate(parameters):
            self._handles.append(parameter.register_hook(partial(self._on_gradient, index)))
        return 1

    @torch.no_grad()
    def _on_gradient(self, index: int, grad: Tensor) -> None:
        forward = self._forwards.current if self._forwards else None
        if forward is None or grad.is_sparse or not self._open(forward, grad) or not self._fresh:
            return
        dim = self.sketcher.dim
        values = grad.flatten()[:: -(-grad.numel() // _MAX_VALUES)]
        start = index * 37 % dim
        values = nn.functional.pad(values.float(), (start, -(start + len(values)) % dim))
        if index not in self._signs:
            signs = np.random.default_rng(index).choice(np.array([-1, 1], np.float32), len(values))
            self._signs[index] = torch.from_numpy(signs).to(grad.device, non_blocking=True)
        folded = (values * self._signs[index]).view(-1, dim).sum(0) / forward.claim.rows
        forward.projected = [(slice(None), sum((part for _, part in forward.projected), folded))]
