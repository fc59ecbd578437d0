"""Pair balance on full per-example gradients, as published (CD-GraB), for comparison."""

import numpy as np
import torch
import torch.distributed as dist
from tasks import Task
from torch import Tensor, nn


class FullPairBalance:
    """Orders one rank's rows online. The ranks share one running sum, which they update once a step."""

    def __init__(self, task: Task, model: nn.Module, rows: np.ndarray) -> None:
        self.order, self._model = rows, model
        self._front: list[int] = []
        self._back: list[int] = []
        self._sum: Tensor | None = None

        def loss(parameters: dict[str, Tensor], row: dict[str, Tensor]) -> Tensor:
            batch = {name: value[None] for name, value in row.items()}
            return task.loss(lambda x: torch.func.functional_call(model, parameters, (x,)), batch)

        self._gradients = torch.func.vmap(torch.func.grad_and_value(loss), in_dims=(None, 0))

    def step(self, rows: np.ndarray, batch: dict[str, Tensor]) -> Tensor:
        """Leave the batch's mean gradient in `.grad`, and give its rows their places in the next epoch."""
        parameters = dict(self._model.named_parameters())
        gradients, losses = self._gradients({name: value.detach() for name, value in parameters.items()}, batch)
        pairs = len(rows) // 2 * 2
        parts = [(each[0:pairs:2] - each[1:pairs:2]).flatten(1) for each in gradients.values()]
        sizes = [part.shape[1] for part in parts]
        self._sum = parts[0].new_zeros(sum(sizes)) if self._sum is None else self._sum
        # The same signs as one pair after another would give, from a few large products.
        leans = sum(part @ total for part, total in zip(parts, self._sum.split(sizes), strict=True)).cpu().numpy()
        gram = sum(part @ part.T for part in parts).cpu().numpy()
        signs = np.zeros(len(leans), np.float32)
        for pair in range(len(signs)):
            signs[pair] = 1 if leans[pair] + gram[pair] @ signs <= 0 else -1
        self._front += np.where(signs > 0, rows[0:pairs:2], rows[1:pairs:2]).tolist() + rows[pairs:].tolist()
        self._back += np.where(signs > 0, rows[1:pairs:2], rows[0:pairs:2]).tolist()
        weights = torch.from_numpy(signs).to(self._sum.device)
        update = torch.cat([*(weights @ part for part in parts), *(g.mean(0).flatten() for g in gradients.values())])
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        if ranks > 1:
            dist.all_reduce(update)
        change, means = update.chunk(2)
        self._sum += change
        for parameter, mean in zip(parameters.values(), (means / ranks).split(sizes), strict=True):
            parameter.grad = mean.view_as(parameter)
        return losses.mean()

    def next_epoch(self) -> None:
        self.order, self._front, self._back, self._sum = np.array(self._front + self._back[::-1]), [], [], None
