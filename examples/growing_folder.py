"""Trains on a Parquet folder, grows it by 20%, and goes on training with and without a warm start."""

import tempfile
from pathlib import Path

from local_ray import local_ray

# isort: split
import digits
import numpy as np
import pandas as pd
import ray.data
import ray.train.torch
import torch
from models import mlp
from ray.train.torch import TorchTrainer

from ray_grab import GraBDataConfig


def train_loop(config: dict) -> dict[str, float]:
    net, shard, counts = mlp(64, 64, 10), ray.train.get_dataset_shard("train"), {}
    if config["start_from"]:
        with config["start_from"].as_directory() as folder:
            saved = torch.load(Path(folder, "state.pt"), weights_only=True)
        net.load_state_dict(saved["model"])
        if config["warm"]:
            counts = shard.warm_start(saved["shard"])
    model = ray.train.torch.prepare_model(net)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.002)
    shard.watch(model, every=1)
    for _ in range(config["epochs"]):
        for batch in shard.iter_torch_batches(batch_size=32):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch["x"]), batch["y"]).backward()
            optimizer.step()
    state = {"model": net.state_dict(), "shard": shard.state_dict()}
    with tempfile.TemporaryDirectory() as folder:
        torch.save(state, Path(folder, "state.pt"))
        first = ray.train.get_context().get_world_rank() == 0
        ray.train.report({}, checkpoint=ray.train.Checkpoint.from_directory(folder) if first else None)
    return {**counts, "batch_noise": shard.metrics()["batch_noise"]}


def train(folder: str, **config: object) -> ray.train.Result:
    trainer = TorchTrainer(
        train_loop,
        train_loop_config=config,
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        datasets={"train": ray.data.read_parquet(folder)},
        dataset_config=GraBDataConfig(id_column="id"),
    )
    return trainer.fit()


def main() -> dict[str, dict[str, float]]:
    x, y = digits.columns().values()
    table = pd.DataFrame({"id": np.arange(len(y)), "x": list(x), "y": y})
    with tempfile.TemporaryDirectory() as folder:
        table[:1495].to_parquet(Path(folder, "old.parquet"), index=False)
        checkpoint = train(folder, epochs=10, start_from=None).checkpoint
        table[1495:1794].to_parquet(Path(folder, "new.parquet"), index=False)
        return {
            start: train(folder, epochs=1, start_from=checkpoint, warm=start == "warm").return_value
            for start in ("cold", "warm")
        }


if __name__ == "__main__":
    with local_ray():
        print(*main().items(), sep="\n")
