"""Whole-run time through TorchTrainer with `watch`, against `balance="random"` without it.

The two take turns, an epoch each. Each waits for its next order before its clock stops.
"""

import copy
import math
from collections.abc import Iterator
from functools import partial

from local_ray import local_ray

# isort: split
import numpy as np
import ray.train.torch
import torch
from compare import dataset_of
from tasks import Task

from .common import arguments, publish, seconds
from .trainer import ON_DEVICE, fit
from .workloads import ALL, WORKLOADS, workload


def epochs(task: Task, net: torch.nn.Module, name: str, rows: int, size: int) -> Iterator[None]:
    ranks = ray.train.get_context().get_world_size()
    model, shard = ray.train.torch.prepare_model(net), ray.train.get_dataset_shard(name)
    shard.watch(model)
    step = task.stepper(model, task.step_size, task.epochs * math.ceil(rows / size))
    batches = shard.iter_torch_batches(batch_size=size // ranks)
    while True:
        next(iter(batches))
        yield
        for batch in batches:
            step(batch)
        if torch.cuda.is_available():
            torch.cuda.synchronize()


def loop(task: Task, shared: ray.ObjectRef, rows: int) -> dict[str, float]:
    net, size = ray.get(shared), task.batch
    runs = [epochs(task, copy.deepcopy(net), name, rows, size) for name in ("random", "tree")]
    for run in runs:
        next(run)
    shard = ray.train.get_dataset_shard("tree")
    start_up = shard.metrics()["data_wait_s"]
    plain, watched = np.sum([[seconds(partial(next, run)) for run in runs] for _ in range(task.epochs)], axis=0)
    waited = shard.metrics()["data_wait_s"] - start_up
    steps = task.epochs * math.ceil(rows / size)
    return {"plain_step_ms": plain / steps * 1e3, "time_ratio": watched / plain, "share_waited": waited / watched}


def main() -> None:
    args, results = arguments(__doc__, ALL, device="cpu"), []
    for name in WORKLOADS[args.device] if args.only is ALL else args.only:
        task, columns = workload(name, args.data)
        net = task.model()
        with local_ray(log_to_driver=False):
            dataset, options = dataset_of(columns), {"per_epoch_preprocessor": task.augment}
            entries = {balance: (dataset, {"balance": balance, **options}) for balance in ("random", "tree")}
            found = fit(partial(loop, task, ray.put(net), len(columns["y"])), entries, **ON_DEVICE[args.device])
        results.append({"model": name, **found})
        publish(results, args.out / f"watching-{args.device}.csv")


if __name__ == "__main__":
    main()
