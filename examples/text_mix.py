"""A byte model on text of very uneven length from three sources of very uneven size.

The texts are the docstrings of NumPy, pandas and Python's json module, so nothing is downloaded.
"""

import inspect
import json

from local_ray import local_ray

# isort: split
import numpy as np
import pandas as pd
import ray.data
import ray.train.torch
import torch
from models import ByteTransformer
from ray.train.torch import TorchTrainer
from torch.nn.utils.rnn import pad_sequence

from ray_grab import GraBDataConfig, UniMax

LONGEST, EPOCHS = 128, 3


def paragraphs() -> list[dict]:
    texts = {
        (module.__name__, paragraph.encode()[:LONGEST])
        for module in (np, pd, json)
        for member in vars(module).values()
        for paragraph in (inspect.getdoc(member) or "").split("\n\n")
        if len(paragraph) > 1
    }
    return [{"source": source, "text": text, "bytes": len(text)} for source, text in sorted(texts)]


def collate(batch: dict[str, np.ndarray]) -> torch.Tensor:
    return pad_sequence([torch.tensor(list(text)) for text in batch["text"]], batch_first=True)


def train_loop() -> list[dict[str, float]]:
    model = ray.train.torch.prepare_model(ByteTransformer(LONGEST))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    shard = ray.train.get_dataset_shard("train")
    shard.watch(model)
    history = []
    for _ in range(EPOCHS):
        losses, real, padded = [], 0, 0
        for ids in shard.iter_torch_batches(max_cost=1024, collate_fn=collate):
            logits = model(ids[:, :-1])
            loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), ids[:, 1:], ignore_index=0)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            real, padded = real + int((ids > 0).sum()), padded + ids.numel()
        history.append({"loss": float(np.mean(losses)), "padding": 1 - real / padded, **shard.metrics()})
    return history


def main() -> list[dict[str, float]]:
    mix = UniMax("source", budget=400_000, max_repeats=4, epochs=EPOCHS, size="bytes")
    trainer = TorchTrainer(
        train_loop,
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        datasets={"train": ray.data.from_items(paragraphs())},
        dataset_config=GraBDataConfig(cost="bytes", group_size=1024, mix=mix),
    )
    return trainer.fit().return_value


if __name__ == "__main__":
    with local_ray():
        print(pd.DataFrame(main()).to_string())
