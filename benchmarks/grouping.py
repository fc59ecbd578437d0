"""SST-2 with and without grouping by length: padding, step time and loss."""

import math
import time
from functools import partial
from pathlib import Path
from typing import Any

from local_ray import local_ray

# isort: split
import numpy as np
import pandas as pd
import ray.train.torch
import torch
from compare import dataset_of
from tasks import TASKS

from .common import arguments, publish
from .trainer import WORKERS, fit

TASK, BATCH, SEEDS = TASKS["sst2"], 64, 3
GROUPED = {"cost": lambda batch: [len(ids) for ids in batch["x"]], "group_size": 3456}
SETTINGS = {
    "random": {"balance": "random"},
    "tree": {},
    "random, grouped": {"balance": "random", **GROUPED},
    "tree, grouped": GROUPED,
}


def run(columns: dict[str, np.ndarray], name: str, seed: int) -> dict[str, Any]:
    torch.manual_seed(seed)
    model, shard = ray.train.torch.prepare_model(TASK.model()), ray.train.get_dataset_shard(f"{name} {seed}")
    shard.watch(model)
    step = TASK.stepper(model, TASK.step_size, TASK.epochs * math.ceil(len(columns["y"]) / BATCH))
    times, real, padded = [], 0, 0
    for _ in range(TASK.epochs):
        for batch in shard.iter_torch_batches(batch_size=BATCH // WORKERS, collate_fn=TASK.collate):
            start = time.perf_counter()
            step(batch)
            times.append(time.perf_counter() - start)
            real, padded = real + int((batch["x"] > 0).sum()), padded + batch["x"].numel()
    figures = {"padding": 1 - real / padded, "step_ms": np.mean(times) * 1e3, "loss": TASK.evaluate(model, columns)}
    return {"order": name, **figures, "run_noise": shard.metrics()["run_noise"]}


def loop(folder: Path) -> list[dict[str, Any]]:
    columns = TASK.load(folder)[0]
    return [run(columns, name, seed) for seed in range(SEEDS) for name in SETTINGS]


if __name__ == "__main__":
    args = arguments(__doc__, ["sst2"])
    with local_ray(log_to_driver=False):
        dataset = dataset_of(TASK.load(args.data)[0])
        entries = {f"{n} {seed}": (dataset, {**o, "seed": seed}) for seed in range(SEEDS) for n, o in SETTINGS.items()}
        groups = pd.DataFrame(fit(partial(loop, args.data), entries)).groupby("order", sort=False)
    table = groups.mean().assign(loss_sd=groups.loss.std())
    table["gain_kept"] = (table.loss["random"] - table.loss) / (table.loss["random"] - table.loss["tree"])
    publish(table.reset_index(), args.out / "grouping.csv")
