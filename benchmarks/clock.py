"""Seconds to reach stock Ray's final training loss, through TorchTrainer with two workers."""

import json
import math
import time
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from local_ray import local_ray

# isort: split
import numpy as np
import ray.train.torch
import torch
import torch.distributed as dist
from compare import dataset_of
from tasks import TASKS, Columns, Task, pad

from .clock_report import report
from .common import arguments
from .full_gradients import FullPairBalance
from .trainer import WORKERS, Entry, fit
from .tune import STEP_SIZES, short_epochs

SHUFFLE_BUFFER = 8192


@dataclass(frozen=True)
class Run:
    contender: str
    seed: int
    epochs: int
    step_size: float

    @property
    def name(self) -> str:
        return f"{self.contender}-{self.epochs}-{self.seed}"

    def entry(self, dataset: ray.data.Dataset) -> Entry:
        if self.contender in ("random", "tree"):
            return dataset, {"balance": self.contender, "seed": self.seed}
        return dataset.random_shuffle() if self.contender == "stock shuffle" else dataset, None


def runs_of(name: str, batch: int, seeds: int, full_seeds: int) -> list[Run]:
    tuned, epochs = json.loads(STEP_SIZES.read_text())[f"{name} {batch}"], TASKS[name].epochs
    plan = [
        ("stock shuffle", epochs, tuned["random"]),
        ("stock buffer", epochs, tuned["random"]),
        ("random", epochs, tuned["random"]),
        ("tree", epochs, tuned["tree"]),
        ("tree", short_epochs(name), tuned["tree_short"]),
    ]
    runs = [Run(contender, seed, *settings) for seed in range(seeds) for contender, *settings in plan]
    return runs + [Run("full pair", seed, epochs, tuned["tree"]) for seed in range(full_seeds)]


def train(task: Task, run: Run, net: torch.nn.Module, columns: Columns, size: int) -> dict[str, Any]:
    """The clock runs from before the shard is fetched to after the last step."""
    rows = len(columns["y"])
    steps = run.epochs * math.ceil(rows / (size * WORKERS))
    curve, figures = [], {}
    dist.barrier()
    start = time.perf_counter()
    if run.contender == "full pair":
        # Each rank keeps its rows in memory, as published, and pays nothing for delivery.
        mine = np.random.default_rng(run.seed).permutation(rows)[dist.get_rank() :: WORKERS]
        balance = FullPairBalance(task, net, mine)

        def backward(_: object, index: np.ndarray) -> torch.Tensor:
            return balance.step(index, pad({key: values[index] for key, values in columns.items()}))

        def batches() -> Any:
            yield from np.split(balance.order, range(size, len(mine), size))
            balance.next_epoch()

        step = task.stepper(net, run.step_size, steps, backward)
    else:
        model, shard = ray.train.torch.prepare_model(net), ray.train.get_dataset_shard(run.name)
        if run.contender == "tree":
            shard.watch(model)
        buffer = SHUFFLE_BUFFER if run.contender == "stock buffer" else None
        batches = partial(
            shard.iter_torch_batches, batch_size=size, collate_fn=task.collate, local_shuffle_buffer_size=buffer
        )
        step = task.stepper(model, run.step_size, steps)
    ready = time.perf_counter() - start
    for _ in range(run.epochs):
        loss = torch.stack([step(batch) for batch in batches()]).mean().item()
        curve.append((time.perf_counter() - start, loss))
    if run.contender in ("random", "tree"):
        figures = shard.metrics()
    return {"seconds": curve[-1][0], "ready_s": ready, "curve": curve, **figures}


def loop(name: str, folder: Path, batch: int, runs: list[Run]) -> list[dict[str, Any]]:
    task, results = TASKS[name], []
    train_rows, test_rows = task.load(folder)
    warm_up = task.stepper(task.model(), 0.0, 1)
    warm_up(pad({key: values[:8] for key, values in train_rows.items()}))
    for run in runs:
        torch.manual_seed(run.seed)
        net = task.model()
        result = train(task, run, net, train_rows, batch // WORKERS)
        if dist.get_rank() == 0:
            losses = {"train": task.evaluate(net, train_rows), "held_out": task.evaluate(net, test_rows)}
            results.append({"task": name, "batch": batch, **asdict(run), **losses, **result})
    return results


def main() -> None:
    args = arguments(__doc__, list(TASKS), batches=[64, 512], seeds=3, full_seeds=3, quick=False, report_only=False)
    if args.quick:
        args.only, args.batches, args.seeds, args.full_seeds = args.only[:1], args.batches[:1], 1, 1
    for batch in [] if args.report_only else args.batches:
        for name in args.only:
            runs = runs_of(name, batch, args.seeds, args.full_seeds)
            with local_ray(log_to_driver=False):
                dataset = dataset_of(TASKS[name].load(args.data)[0])
                entries = {run.name: run.entry(dataset) for run in runs}
                results = fit(partial(loop, name, args.data, batch, runs), entries)
            (args.out / f"clock-{name}-{batch}.json").write_text(json.dumps(results))
            print(f"Finished {name} at a global batch of {batch}.", flush=True)
    report(args.out)


if __name__ == "__main__":
    main()
