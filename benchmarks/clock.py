"""Steps and seconds to the same held-out loss, through TorchTrainer with two workers or one GPU."""

import copy
import json
import math
import os
import tempfile
import time
from argparse import Namespace
from dataclasses import asdict, dataclass
from typing import Any

from local_ray import local_ray

# isort: split
import numpy as np
import ray.train.torch
import torch
import torch.distributed as dist
from compare import dataset_of
from sources import Columns
from tasks import TASKS, Task, pad

from ray_grab.order.compiling import compile_ahead

from . import infobatch
from .clock_report import report
from .common import arguments
from .trainer import ON_DEVICE, Entry, fit
from .tune import CLOCKED, STEP_SIZES

SHUFFLE_BUFFER = 8192
# Whose step size each takes. The thinned run is first, so that it is the one to meet an empty compilation cache.
CONTENDERS = {
    "thinned": "thinned",
    "stock shuffle": "random",
    "tree": "random",
    "long random": "long random",
    "stock buffer": "random",
    "infobatch": "infobatch",
}


@dataclass(frozen=True)
class Run:
    contender: str
    seed: int
    passes: int  # over as many rows as the dataset has
    step_size: float

    def entry(self, task: Task, dataset: ray.data.Dataset) -> Entry:
        if self.contender in ("thinned", "tree", "long random"):
            balance = "random" if self.contender == "long random" else "tree"
            thin = task.thin if self.contender == "thinned" else None
            return dataset, {
                "balance": balance,
                "thin": thin,
                "seed": self.seed,
                "per_epoch_preprocessor": task.augment,
            }
        return dataset.random_shuffle() if self.contender == "stock shuffle" else dataset, None


def runs_of(name: str, seed: int) -> list[Run]:
    tuned, epochs = json.loads(STEP_SIZES.read_text()), TASKS[name].epochs
    return [
        Run(contender, seed, epochs * (2 if contender == "long random" else 1), tuned[f"{name} {like}"])
        for contender, like in CONTENDERS.items()
    ]


def since(start: float) -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def train(task: Task, run: Run, model: torch.nn.Module, columns: Columns) -> dict[str, Any]:
    """The clock runs from before the shard is fetched to after the last step."""
    size, epochs, stock = task.batch // dist.get_world_size(), run.passes, run.contender.startswith("stock")
    steps, clock, verdicts = epochs * math.ceil(len(columns["y"]) / task.batch), [], []
    dist.barrier()
    start = time.perf_counter()
    if run.contender == "infobatch":
        infobatch.train(task, model, columns, run.step_size, steps, run.seed)
        return {"clock": [since(start)]}
    shard = ray.train.get_dataset_shard(run.contender)
    if run.contender in ("thinned", "tree"):
        shard.watch(model)
    if run.contender == "thinned":
        epochs = round(epochs / task.thin.keep)
        steps = epochs * shard.steps_per_epoch(size)
    # For stock Ray, augmenting in the workers' collate threads needs no task and no copy through the object store.
    collate = (lambda batch: pad(task.augment(batch))) if stock and task.augment else None
    buffer = SHUFFLE_BUFFER if run.contender == "stock buffer" else None
    step = task.stepper(model, run.step_size, steps)
    for _ in range(epochs):
        for batch in shard.iter_torch_batches(batch_size=size, collate_fn=collate, local_shuffle_buffer_size=buffer):
            step(batch)
        clock.append(since(start))
        verdicts += [] if stock else shard.stats().splitlines()[-1:]
    return {"clock": clock, "verdicts": verdicts, **({} if stock else shard.metrics())}


def loop(name: str, data: tuple[Columns, Columns], start: torch.nn.Module, runs: list[Run]) -> list[dict[str, Any]]:
    task, results = TASKS[name], []
    for run in [None, *runs]:
        net = copy.deepcopy(start)
        model = ray.train.torch.prepare_model(net)
        if run is None:  # warms the libraries
            batch = task.gather(data[0], slice(task.batch // dist.get_world_size()), np.random.default_rng(0))
            task.stepper(model, 0.0, 1)({key: x.to(ray.train.torch.get_device()) for key, x in batch.items()})
            continue
        result = train(task, run, model, data[0])
        if dist.get_rank() == 0:
            results.append({"task": name, **asdict(run), "held_out": task.evaluate(net, data[1]), **result})
    return results


def measure(name: str, seed: int, args: Namespace) -> list[dict[str, Any]]:
    task, runs = TASKS[name], [run for run in runs_of(name, seed) if run.contender not in args.without]
    torch.manual_seed(seed)
    data, start = task.load(args.data), task.model()
    compile_ahead.cache_clear()  # as in a new process
    with tempfile.TemporaryDirectory() as os.environ["NUMBA_CACHE_DIR"], local_ray(log_to_driver=False):
        dataset, shared = dataset_of(data[0]), ray.put((data, start))
        entries = {run.contender: run.entry(task, dataset) for run in runs}
        return fit(lambda: loop(name, *ray.get(shared), runs), entries, **ON_DEVICE[args.device])


def main() -> None:
    args = arguments(__doc__, CLOCKED, seeds=[0, 1, 2], without=[""], device="cpu", report_only=False)
    for name in [] if args.report_only else args.only:
        for seed in args.seeds:
            results = measure(name, seed, args)
            (args.out / f"clock-{name}-{seed}.json").write_text(json.dumps(results))
            print(f"Finished {name} with seed {seed}.", flush=True)
    report(args.out)


if __name__ == "__main__":
    main()
