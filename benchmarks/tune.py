"""Finds each contender's step size for `benchmarks.clock`, and writes them to step_sizes.json.

One process with the global batch takes the same steps as two workers with half of it each, and is quicker.
"""

import json
import math
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import torch
from tasks import TASKS, pad

from ray_grab import OrderedSampler

from .common import arguments

STEP_SIZES = Path(__file__).with_name("step_sizes.json")
GRID = 1.5
SEEDS = {"housing": (10, 11, 12), "sst2": (10, 11)}  # none that the benchmark uses


def short_epochs(name: str) -> int:
    return math.ceil(TASKS[name].epochs / 2)


def final_loss(name: str, folder: Path, batch: int, ordered: bool, epochs: int, step_size: float, seed: int) -> float:
    task = TASKS[name]
    columns, rng = task.load(folder)[0], np.random.default_rng(seed)
    torch.manual_seed(seed)
    model, rows = task.model(), len(columns["y"])
    sampler = OrderedSampler(range(rows), batch, model=model, seed=seed) if ordered else None
    step = task.stepper(model, step_size, epochs * math.ceil(rows / batch))
    for _ in range(epochs):
        for index in sampler or np.split(rng.permutation(rows), range(batch, rows, batch)):
            step(pad({key: values[index] for key, values in columns.items()}))
    return float(np.nan_to_num(task.evaluate(model, columns), nan=math.inf))


def tune(name: str, folder: Path, batch: int) -> dict[str, float]:
    """Walk along the grid until both neighbours are worse. Each search starts where the last one ended."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    task, best, place = TASKS[name], {}, 0 if batch <= 64 else 2
    for contender, epochs in [("random", task.epochs), ("tree", task.epochs), ("tree_short", short_epochs(name))]:

        @cache
        def loss(place: int, ordered: bool = contender != "random", epochs: int = epochs) -> float:
            step_size = task.step_size * GRID**place
            losses = [final_loss(name, folder, batch, ordered, epochs, step_size, s) for s in SEEDS.get(name, [10])]
            print(f"{name} {batch} {ordered=} {epochs=} {step_size=:.3g}: {np.mean(losses):.4f}", flush=True)
            return float(np.mean(losses))

        for direction in (1, -1):
            while loss(place + direction) < loss(place):
                place += direction
        best[contender] = float(f"{task.step_size * GRID**place:.3g}")
    return best


if __name__ == "__main__":
    args = arguments(__doc__, list(TASKS), batches=[64, 512], processes=2)
    with ProcessPoolExecutor(args.processes) as pool:
        jobs = {f"{name} {b}": pool.submit(tune, name, args.data, b) for name in args.only for b in args.batches}
        for key, job in jobs.items():
            found = {key: job.result()}
            known = json.loads(STEP_SIZES.read_text()) if STEP_SIZES.exists() else {}
            STEP_SIZES.write_text(json.dumps(known | found, indent=1) + "\n")
