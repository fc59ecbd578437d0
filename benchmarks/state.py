"""Saving and loading a million rows' state, against an epoch of the housing MLP on as many rows."""

import math
import tempfile
import time
from pathlib import Path

from local_ray import local_ray

# isort: split
import numpy as np
import ray.train.torch
import torch
import torch.distributed as dist
from compare import dataset_of
from tasks import TASKS

from .common import arguments, publish, seconds
from .trainer import fit

ROWS, TASK = 1_000_000, TASKS["housing"]


def loop(file: Path) -> dict[str, float]:
    model, shard = ray.train.torch.prepare_model(TASK.model()), ray.train.get_dataset_shard("train")
    shard.watch(model)
    step = TASK.stepper(model, TASK.step_size, 2 * math.ceil(ROWS / 64))
    start = time.perf_counter()
    for batch in shard.iter_torch_batches(batch_size=32):
        step(batch)
    epoch_s = time.perf_counter() - start
    batches = iter(shard.iter_torch_batches(batch_size=32))
    for _ in range(2000):
        step(next(batches))

    def save() -> None:
        state = shard.state_dict()
        if dist.get_rank() == 0:
            torch.save(state, file)
        dist.barrier()

    save_s, load_s = seconds(save), seconds(lambda: shard.load_state_dict(torch.load(file, weights_only=True)))
    shares = {"save_share": save_s / epoch_s, "load_share": load_s / epoch_s}
    return {
        "epoch_s": epoch_s,
        "save_s": save_s,
        "load_s": load_s,
        **shares,
        "bytes_per_row": file.stat().st_size / ROWS,
    }


if __name__ == "__main__":
    args = arguments(__doc__, ["housing"])
    columns = TASK.load(args.data)[0]
    index = np.random.default_rng(0).integers(len(columns["y"]), size=ROWS)
    with local_ray(log_to_driver=False), tempfile.TemporaryDirectory() as folder:
        dataset = dataset_of({key: values[index] for key, values in columns.items()})
        publish([fit(lambda: loop(Path(folder, "state.pt")), {"train": (dataset, {})})], args.out / "state.csv")
