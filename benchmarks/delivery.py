"""Shuffled rows a second with no model, against stock Ray unshuffled and other loaders in the same processes."""

import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from local_ray import local_cluster, local_ray

# isort: split
import numpy as np
import pandas as pd
import pyarrow as pa
import ray.train
import torch
import torch.distributed as dist

from . import shapes
from .common import arguments, publish
from .other_loaders import BATCH, installed
from .trainer import ON_THREE_NODES, fit

ROWS = {"tensors": 500_000, "columns": 2_000_000, "text": 500_000, "ragged": 500_000, "jpegs": 400_000, "wide": 16_000}
OURS = {
    "ours": {"balance": "random"},
    "ours, streaming": {"balance": "random", "max_object_store_memory_fraction": 0.3},
    "ours, balanced": {},  # by sketches from the first epoch. On a cluster, ranks then get their own node's rows
}
_EPOCHS = 4  # of which the first is not counted
_PATIENCE_S = 0.5  # a slow loader's pace is known by then


def rows_per_second(batches: Iterable[shapes.Columns], patient: bool) -> float:
    """The loop reads every value of a wide row once, as any model would. Stock Ray's are otherwise never touched."""
    dist.barrier()
    start, rows = time.perf_counter(), 0
    for batch in batches:
        rows += len(batch["y" if "y" in batch else "c0"])
        if "x" in batch and batch["x"].shape[1] > 10_000:
            torch.as_tensor(batch["x"]).sum()
        if not patient and time.perf_counter() - start > _PATIENCE_S:
            break
    dist.all_reduce(total := torch.tensor(rows))
    return total.item() / (time.perf_counter() - start)


def measure(shape: str, folder: Path, others: list[str]) -> dict[str, Any]:
    def on_ray(name: str, epoch: int) -> Iterator[shapes.Columns]:
        shard, rng = shards[name], np.random.default_rng(dist.get_rank())
        iterate = shard.iter_batches if shape in ("text", "ragged", "jpegs") else shard.iter_torch_batches
        for batch in iterate(batch_size=BATCH):
            if name == "ours, balanced" and not epoch:
                shard.report_sketches(rng.standard_normal((len(next(iter(batch.values()))), 32), np.float32))
            yield batch

    shards = {name: ray.train.get_dataset_shard(name) for name in ("stock", *OURS)}
    contenders: dict[tuple[str, str], Callable[[int], Iterable[shapes.Columns]]] = {
        (name, ""): partial(on_ray, name) for name in shards
    }
    for name in others:
        settings = installed()[name].settings(folder / name, ROWS[shape], dist.get_rank(), dist.get_world_size())
        contenders |= {(name, setting): batches for setting, batches in settings.items()}
    speeds = pd.DataFrame(
        {key: rows_per_second(batches(epoch), key[0] not in others) for key, batches in contenders.items()}
        for epoch in range(_EPOCHS)
    )
    best = speeds[1:].median().groupby(lambda key: key[0], sort=False).max()
    return {
        "shape": shape,
        **best,
        "against_stock": best.ours / best.stock,
        "against_best": best.ours / best[others].max(),
    }


def run(shape: str, args: Namespace) -> dict[str, Any]:
    """In a Ray of its own: on three nodes, the actors of all shapes together would not fit in memory."""
    started = local_cluster(object_store_memory=2**31) if args.cluster else local_ray(log_to_driver=False)
    with started, tempfile.TemporaryDirectory() as folder:
        make = partial(shapes.jpegs, args.data) if shape == "jpegs" else getattr(shapes, shape)
        dataset = shapes.lazy(make, ROWS[shape], 12).materialize()
        entries = {name: (dataset, options) for name, options in OURS.items()}
        for name in args.others:
            (place := Path(folder, name)).mkdir()
            installed()[name].write(pa.concat_tables(ray.get(dataset.to_arrow_refs())), place)
        scaling = ON_THREE_NODES if args.cluster else {}
        return fit(partial(measure, shape, Path(folder), args.others), {"stock": (dataset, None), **entries}, **scaling)


def main() -> None:
    args, results = arguments(__doc__, list(ROWS), cluster=False, others=list(installed())), []
    for shape in args.only:
        results.append(run(shape, args))
        publish(results, args.out / f"delivery{'-cluster' * args.cluster}.csv")


if __name__ == "__main__":
    main()
