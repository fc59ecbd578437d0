"""Trains on scikit-learn's digits with two workers, in random and in balanced order, and plots both losses.

The step size is constant. Digits is so easy that with a decaying one both orders end level; housing.py and
fashion_mnist.py show the gain that remains under a tuned decay.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from local_ray import local_ray

# isort: split
import digits
import ray.train.torch
import torch
from matplotlib.figure import Figure
from ray.train import ScalingConfig
from ray.train.torch import TorchTrainer
from ray.util.queue import Empty, Queue
from torch import nn

from ray_grab import GraBDataConfig


def train_loop(config: dict) -> list[float]:
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    model = ray.train.torch.prepare_model(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    shard = ray.train.get_dataset_shard("train")
    shard.watch(model)
    x, y = map(torch.tensor, digits.columns().values())
    losses = []
    for epoch in range(config["epochs"]):
        for batch in shard.iter_torch_batches(batch_size=32):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch["x"]), batch["y"]).backward()
            optimizer.step()
        with torch.no_grad():
            losses.append(nn.functional.cross_entropy(net(x), y).item())
        if ray.train.get_context().get_world_rank() == 0:
            config["progress"].put(f"{config['balance']} order, epoch {epoch}: loss {losses[-1]:.4f}")
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--epochs", type=int, default=15)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    curves = {}
    with local_ray(log_to_driver=False), ThreadPoolExecutor(1) as pool:
        progress = Queue(actor_options={"num_cpus": 0})
        for balance in ("random", "tree"):
            print(f"Starting two workers for {balance} order...", flush=True)
            trainer = TorchTrainer(
                train_loop,
                train_loop_config={"epochs": args.epochs, "balance": balance, "progress": progress},
                scaling_config=ScalingConfig(num_workers=2),
                datasets={"train": digits.dataset()},
                dataset_config=GraBDataConfig(balance=balance),
            )
            run = pool.submit(trainer.fit)
            while not (run.done() and progress.empty()):
                with suppress(Empty):
                    print(progress.get(timeout=1), flush=True)
            curves[balance] = run.result().return_value

    print("\nepoch  random order  balanced order")
    for epoch, (random, tree) in enumerate(zip(*curves.values(), strict=True)):
        print(f"{epoch:5}  {random:12.4f}  {tree:14.4f}")
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for label, losses in zip(("random order", "balanced order"), curves.values(), strict=True):
        axes.semilogy(losses, label=label)
    axes.set(xlabel="epoch", ylabel="training loss", title="Digits, two workers")
    axes.legend()
    figure.savefig(args.out / "demo.png")
    print(f"Saved {args.out / 'demo.png'}")


if __name__ == "__main__":
    main()
