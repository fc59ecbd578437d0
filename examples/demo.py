"""Predicts flight delays with two workers: on stock Ray, and with ray_grab in fewer steps. Plots both losses.

The data is `nycflights13` (CC0). The step size is about the best for both, and decays to zero over each one's run.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from local_ray import local_ray

# isort: split
import numpy as np
import ray.train.torch
import sources
import torch
from compare import dataset_of
from matplotlib.figure import Figure
from ray.train import ScalingConfig
from ray.train.torch import TorchTrainer
from ray.util.queue import Empty, Queue
from tasks import TASKS

from ray_grab import GraBDataConfig

TASK, WORKERS, ROWS = TASKS["flights"], 2, 65_536
STOCK_EPOCHS, THINNED_EPOCHS = 8, 24  # a thinned epoch has a quarter of the rows
STOCK, OURS = "stock Ray", "ray_grab"

Curve = list[tuple[float, float]]  # seconds of training, and the held-out loss


def train(side: str, seed: int, held_out: sources.Columns) -> Curve:
    torch.manual_seed(seed)
    net = TASK.model()
    model, size, curve = ray.train.torch.prepare_model(net), TASK.batch // WORKERS, []
    start = time.perf_counter()
    shard = ray.train.get_dataset_shard(f"{side} {seed}")
    if side == OURS:
        shard.watch(model)
        epochs = THINNED_EPOCHS
        step = TASK.stepper(model, TASK.step_size, epochs * shard.steps_per_epoch(size))
    else:
        epochs, step = STOCK_EPOCHS, TASK.stepper(model, TASK.step_size, STOCK_EPOCHS * ROWS // TASK.batch)
    for epoch in range(1, epochs + 1):
        for batch in shard.iter_torch_batches(batch_size=size):
            step(batch)  # under thinning, it multiplies each row's loss by batch["weight"]
        if side == STOCK or epoch % 2 == 0:
            seconds = time.perf_counter() - start
            curve.append((seconds, TASK.evaluate(net, held_out)))
            start = time.perf_counter() - seconds
    return curve


def train_loop(config: dict) -> dict[str, list[Curve]]:
    curves: dict[str, list[Curve]] = {STOCK: [], OURS: []}
    for seed in range(config["seeds"]):
        for side, runs in curves.items():
            runs.append(train(side, seed, ray.get(config["held_out"])))
            if ray.train.get_context().get_world_rank() == 0:
                seconds, loss = runs[-1][-1]
                config["progress"].put(f"{side:9}  seed {seed}: held-out loss {loss:.4f} after {seconds:.1f} s")
    return curves


def run(seeds: int) -> dict[str, list[Curve]]:
    """One trainer runs both sides, since a dataset that is not named in the config is delivered by stock Ray."""
    rows, held_out = sources.flights(rows=ROWS)
    dataset, progress = dataset_of(rows), Queue(actor_options={"num_cpus": 0})
    ours = {f"{OURS} {seed}": dataset for seed in range(seeds)}
    trainer = TorchTrainer(
        train_loop,
        train_loop_config={"seeds": seeds, "held_out": ray.put(held_out), "progress": progress},
        scaling_config=ScalingConfig(num_workers=WORKERS),
        datasets=ours | {f"{STOCK} {seed}": dataset.random_shuffle() for seed in range(seeds)},
        dataset_config=GraBDataConfig(datasets_to_order=list(ours), thin=TASK.thin),
    )
    with ThreadPoolExecutor(1) as pool:
        fit = pool.submit(trainer.fit)
        while not (fit.done() and progress.empty()):
            with suppress(Empty):
                print(progress.get(timeout=1), flush=True)
    return fit.result().return_value


def conclusion(stock: np.ndarray, ours: np.ndarray) -> str:
    (stock_s, target), reached = stock[-1], ours[ours[:, 1] <= stock[-1, 1]]
    if len(reached):
        return f"{OURS} reached {STOCK}'s held-out loss of {target:.4f} in {reached[0, 0] / stock_s:.2f} of its time."
    seconds, loss = ours[-1]
    return f"{OURS} stopped at {loss:.4f}, short of {STOCK}'s {target:.4f}, after {seconds / stock_s:.2f} of its time."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--seeds", type=int, default=2)
    args = parser.parse_args()
    print("Starting Ray and two workers...", flush=True)
    with local_ray(log_to_driver=False):
        curves = {side: np.array(runs) for side, runs in run(args.seeds).items()}
    means = {side: runs.mean(axis=0) for side, runs in curves.items()}
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for side, runs in curves.items():
        axes.plot(*means[side].T, label=side)
        axes.fill_between(means[side][:, 0], runs[..., 1].min(axis=0), runs[..., 1].max(axis=0), alpha=0.2)
    axes.axhline(means[STOCK][-1, 1], color="grey", linestyle=":")
    axes.set(xlabel="seconds", ylabel="held-out loss", title=f"Flight delays: mean and range of {args.seeds} seeds")
    axes.legend()
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "demo.png")
    print(f"\n{conclusion(means[STOCK], means[OURS])}\nSaved {args.out / 'demo.png'}")


if __name__ == "__main__":
    main()
