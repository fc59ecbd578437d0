"""Rows a second to two workers with no model, against stock Ray in the same run."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from local_ray import local_ray

# isort: split
import numpy as np
import psutil
import ray.data
import ray.train
import torch.distributed as dist

from .common import arguments, publish
from .trainer import fit

Columns = dict[str, Any]


def tensors(ids: np.ndarray) -> Columns:
    return {"x": np.random.default_rng(ids[0]).integers(0, 256, (len(ids), 784), np.uint8), "y": ids}


def columns(ids: np.ndarray) -> Columns:
    return {f"c{index}": (ids + index).astype(np.float32) for index in range(16)}


def text(ids: np.ndarray) -> Columns:
    return {"text": [f"row {row} " * (5 + row % 40) for row in ids], "y": ids}


def ragged(ids: np.ndarray) -> Columns:
    return {"tokens": [list(range(1 + row % 100)) for row in ids], "y": ids}


def wide(ids: np.ndarray) -> Columns:
    return {"x": np.random.default_rng(ids[0]).random((len(ids), 12_000), np.float32), "y": ids}


SHAPES = {tensors: 200_000, columns: 2_000_000, text: 200_000, ragged: 200_000, wide: 10_000}


def lazy(shape: Callable[[np.ndarray], Columns], rows: int, blocks: int = 8) -> ray.data.Dataset:
    return ray.data.range(rows, override_num_blocks=blocks).map_batches(
        lambda batch: shape(batch["id"]), batch_size=None
    )


def epoch_seconds(shard: Any, as_torch: bool, touch: bool = False, sketch: bool = False) -> float:
    """With `touch`, the loop reads every value of `x` once, as any model would."""
    batches = shard.iter_torch_batches(batch_size=256) if as_torch else shard.iter_batches(batch_size=256)
    sketches = np.random.default_rng(0).standard_normal((4096, 128), np.float32)
    dist.barrier()
    start = time.perf_counter()
    for step, batch in enumerate(batches):
        if touch:
            batch["x"].sum()
        if sketch:
            shard.report_sketches(sketches[step % 3840 :][: len(next(iter(batch.values())))])
    dist.barrier()
    return time.perf_counter() - start


def throughput() -> list[dict[str, Any]]:
    def loop(shape: Callable, rows: int) -> list[dict[str, Any]]:
        shards, results = [ray.train.get_dataset_shard(name) for name in ("stock", "ours")], []
        for touch in (False, True) if shape is wide else (False,):
            times = [[epoch_seconds(shard, shape not in (text, ragged), touch) for shard in shards] for _ in range(4)]
            stock, ours = rows / np.median(times[1:], axis=0)
            name = shape.__name__ + ", read once" * touch
            results.append({"shape": name, "stock_rows_per_s": stock, "ours_rows_per_s": ours, "ratio": ours / stock})
        return results

    results = []
    with local_ray(log_to_driver=False):
        for shape, rows in SHAPES.items():
            dataset = lazy(shape, rows).materialize()
            results += fit(
                partial(loop, shape, rows), {"stock": (dataset, None), "ours": (dataset, {"balance": "random"})}
            )
    return results


def our_memory() -> float:
    """Bytes in the coordinator, the row stores and the workers, shared pages counted once."""
    names = ("ray::Coordinator", "ray::RowStore", "ray::RayTrainWorker")
    ours = [p for p in psutil.process_iter(["cmdline"]) if " ".join(p.info["cmdline"] or []).startswith(names)]
    return sum(process.memory_full_info().pss for process in ours)


def scaling() -> list[dict[str, Any]]:
    """With sketches of 128 coordinates and the tree."""

    def loop(rows: int) -> dict[str, Any]:
        before = our_memory()
        shard = ray.train.get_dataset_shard("ours")
        times = [epoch_seconds(shard, True, sketch=True) for _ in range(3)]
        return {
            "rows": rows,
            "us_per_row": min(times[1:]) / rows * 1e6,
            "bytes_per_row": (our_memory() - before) / rows,
        }

    results = []
    for rows in (1_000_000, 10_000_000):
        with local_ray(log_to_driver=False):
            results.append(fit(partial(loop, rows), {"ours": (lazy(columns, rows).materialize(), {})}))
    return results


PARTS = {part.__name__: part for part in (throughput, scaling)}

if __name__ == "__main__":
    args = arguments(__doc__, list(PARTS))
    for name in args.only:
        publish(PARTS[name](), args.out / f"delivery-{name}.csv")
