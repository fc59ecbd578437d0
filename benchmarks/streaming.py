"""Streaming at a fraction of 0.3: speed, use of memory and disk, and how much of the loss gain it keeps."""

import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from local_ray import local_cluster, local_ray

# isort: split
import numpy as np
import ray.train.torch
import torch
from compare import dataset_of
from tasks import TASKS

from .common import arguments, publish
from .peak_use import PeakUse
from .scaling import epoch_seconds, processes, stand_ins
from .shapes import lazy, tensors
from .trainer import ON_THREE_NODES, fit

FRACTION, STORE_BYTES = 0.3, 200_000_000
STREAMING = {"max_object_store_memory_fraction": FRACTION}
ORDERS = {
    "random": {"balance": "random"},
    "in memory": {},
    "streaming": {"max_object_store_memory_fraction": 3e6 / STORE_BYTES},  # eight windows of housing, and a short one
}
_SEEDS = 10


def speed(_: Path) -> list[dict[str, Any]]:
    """Parquet files that hold three times the object store."""
    rows = 3 * STORE_BYTES // 792

    def loop(name: str, epochs: int) -> dict[str, Any]:
        shard, times, memory, disk = ray.train.get_dataset_shard(name), [], [], []
        for _ in range(epochs):
            times.append(epoch_seconds(shard, stand_ins(128) if name == "ours" else None)[1])
            memory.append(sum(p.memory_full_info().pss for p in processes("Coordinator", "RowStore", "RayTrainWorker")))
            disk.append(shutil.disk_usage(tempfile.gettempdir()).used)
        return {
            "contender": name,
            "rows_per_s": rows / np.median(times[1:]),
            "epochs": epochs,
            "memory_mb": [round(size / 1e6) for size in memory[1::3]],
            "disk_growth_mb": (disk[-1] - disk[1]) / 1e6,
        }

    results = []
    with tempfile.TemporaryDirectory() as folder:
        with local_ray(log_to_driver=False):
            lazy(tensors, rows, 60).write_parquet(folder)
        for name, epochs in [("ours", 20), ("stock shuffle", 2)]:
            with local_ray(log_to_driver=False, object_store_memory=STORE_BYTES), PeakUse() as use:
                dataset = ray.data.read_parquet(folder)
                entry = (dataset, STREAMING) if name == "ours" else (dataset.random_shuffle(), None)
                result = fit(partial(loop, name, epochs), {name: entry})
            shares = {f"{kind}_share": getattr(use, kind) / STORE_BYTES for kind in ("held", "occupied", "spilled")}
            results.append(result | shares)
    return results


def losses(folder: Path, seed: int) -> list[list[float]]:
    """Training and held-out loss of the housing MLP in each order, on input sorted by label, on three nodes."""
    task, epochs = TASKS["housing"], 20
    columns, held_out = task.load(folder)
    columns = {key: values[np.argsort(columns["y"][:, 0])] for key, values in columns.items()}

    def run(name: str) -> list[float]:
        torch.manual_seed(seed)
        model, shard = ray.train.torch.prepare_model(task.model()), ray.train.get_dataset_shard(name)
        shard.watch(model)
        step = task.stepper(model, task.step_size, epochs * shard.steps_per_epoch(21))
        for _ in range(epochs):
            for batch in shard.iter_torch_batches(batch_size=21):
                step(batch)
        return [task.evaluate(model, rows) for rows in (columns, held_out)]

    with local_cluster(object_store_memory=STORE_BYTES):
        entries = {name: (dataset_of(columns), {**options, "seed": seed}) for name, options in ORDERS.items()}
        found = fit(lambda: list(map(run, ORDERS)), entries, **ON_THREE_NODES)
    print(f"Seed {seed}: {found}", flush=True)
    return found


def gain(folder: Path) -> list[dict[str, Any]]:
    """The share that is kept varies by some 15 points from seed to seed, so it comes with its standard error."""
    results, found = [], np.array([losses(folder, seed) for seed in range(_SEEDS)])
    for loss, (random, in_memory, streaming) in zip(("training", "held out"), found.T, strict=True):
        full, part = random - in_memory, random - streaming
        kept, means = part.mean() / full.mean(), (random.mean(), in_memory.mean(), streaming.mean())
        error = (part - kept * full).std(ddof=1) / full.mean() / _SEEDS**0.5
        results.append({"loss": loss, **dict(zip(ORDERS, means, strict=True)), "gain_kept": kept, "error": error})
    return results


PARTS = {part.__name__: part for part in (speed, gain)}

if __name__ == "__main__":
    args = arguments(__doc__, list(PARTS))
    for name in args.only:
        publish(PARTS[name](args.data), args.out / f"streaming-{name}.csv")
