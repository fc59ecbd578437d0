"""InfoBatch (Qin et al., arXiv 2303.04947), for comparison.

Rows whose last loss is below the mean are dropped with the chance `PRUNE`, and those that stay weigh more to match. The
end of the run has all rows. Here a run is a number of steps, so that it is as long as the other contenders'.
"""

import numpy as np
import torch
import torch.distributed as dist
from sources import Columns
from tasks import Task
from torch import Tensor, nn

PRUNE, PRUNED_SHARE = 0.5, 0.875


def train(task: Task, model: nn.Module, columns: Columns, step_size: float, steps: int, seed: int) -> None:
    """Every rank holds all rows in memory, and takes its part of each global batch."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    shared, own = np.random.default_rng(seed), np.random.default_rng([seed, rank + 1])
    scores, done = np.ones(len(columns["y"]), np.float32), 0
    device, seen = next(model.parameters()).device, []

    def backward(model: nn.Module, rows: np.ndarray) -> Tensor:
        batch = task.gather(columns, rows, own) | {"weight": torch.from_numpy(weights[rows])}
        batch = {name: values.to(device, non_blocking=True) for name, values in batch.items()}
        losses = task.row_losses(model, batch)
        (losses * batch["weight"]).mean().backward()
        seen.append((rows, losses.detach()))
        return losses

    step = task.stepper(model, step_size, steps, backward)
    while done < steps:
        stop = int(PRUNED_SHARE * steps) if done < int(PRUNED_SHARE * steps) else steps
        easy = (scores < scores.mean()) & (stop < steps)
        weights, changes = np.where(easy, 1 / (1 - PRUNE), 1).astype(np.float32), np.zeros_like(scores)
        order = shared.permutation(np.flatnonzero(~easy | (shared.random(len(easy)) >= PRUNE)))
        for batch in order[: len(order) // task.batch * task.batch].reshape(-1, task.batch)[: stop - done]:
            step(batch[rank::ranks])
            done += 1
        rows, losses = zip(*seen, strict=True)
        rows, seen[:] = np.concatenate(rows), []
        changes[rows] = torch.cat(losses).cpu().numpy() - scores[rows]
        if ranks > 1:
            dist.all_reduce(torch.from_numpy(changes))
        scores += changes
