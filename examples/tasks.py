"""Data, model, loss and optimizer of each example and benchmark task. doc/benchmarks.md lists the sources."""

import gzip
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from models import ByteTransformer, SentenceClassifier, lenet, mlp
from torch import Tensor, nn

Columns = dict[str, np.ndarray]

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # where Debian's package puts it
WORDS, CONTEXT = 4000, 32


def housing(folder: Path) -> tuple[Columns, Columns]:
    table = pd.get_dummies(pd.read_csv(folder / "housing.csv")).astype(np.float32).sample(frac=1, random_state=0)
    train, test = table[: len(table) * 4 // 5], table[len(table) * 4 // 5 :]
    parts = [((part - train.mean()) / train.std()).fillna(0) for part in (train, test)]
    train, test = ({"y": p.pop("median_house_value").to_numpy()[:, None], "x": p.to_numpy()} for p in parts)
    return train, test


def fashion_mnist(folder: Path) -> tuple[Columns, Columns]:
    folder = folder if (folder / "train-images-idx3-ubyte.gz").exists() else FASHION_MNIST

    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)

    train, test = (
        {
            "x": read(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 1, 28, 28),
            "y": read(f"{part}-labels-idx1-ubyte.gz", 8).astype(np.int64),
        }
        for part in ("train", "t10k")
    )
    return train, test


def sst2(folder: Path) -> tuple[Columns, Columns]:
    parts = [
        [line.split("\t") for line in (folder / f"sst2-{name}.tsv").read_text("utf-8").splitlines()]
        for name in ("train", "dev")
    ]
    counts = Counter(word for text, _ in parts[0] for word in text.split())
    ids = {word: index for index, (word, _) in enumerate(counts.most_common(WORDS - 2), 2)}
    train, test = (
        {
            "x": pd.Series([np.array([ids.get(word, 1) for word in text.split()]) for text, _ in part]).to_numpy(),
            "y": np.array([int(label) for _, label in part]),
        }
        for part in parts
    )
    return train, test


def wikitext(folder: Path) -> tuple[Columns, Columns]:
    def pieces(name: str, count: int) -> Columns:
        text = np.fromfile(folder / f"wikitext2-{name}.txt", np.uint8, count * (CONTEXT + 1))
        rows = np.random.default_rng(0).permutation(text.reshape(count, -1)).astype(np.int64)
        return {"x": rows[:, :-1], "y": rows[:, 1:]}

    return pieces("valid", 16_384), pieces("test", 2048)


def pad(batch: Columns) -> dict[str, Tensor]:
    """Tensors, with sequences of uneven length padded by zeros."""

    def tensor(values: np.ndarray) -> Tensor:
        if values.dtype != object:
            return torch.tensor(values)
        lengths = np.array([len(value) for value in values])
        padded = np.zeros((len(values), lengths.max()), np.int64)
        padded[np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(values)
        return torch.from_numpy(padded)

    return {name: tensor(batch[name]) for name in ("x", "y")}


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


@dataclass(frozen=True)
class Task:
    load: Callable[[Path], tuple[Columns, Columns]]
    model: Callable[[], nn.Module]
    criterion: Callable[[Tensor, Tensor], Tensor]
    optimizer: Callable[[Iterable[Tensor], float], torch.optim.Optimizer]
    step_size: float  # the best for random order at a global batch of 64
    epochs: int
    collate: Callable[[Columns], dict[str, Tensor]] | None = None

    def loss(self, model: Callable[[Tensor], Tensor], batch: dict[str, Tensor]) -> Tensor:
        x = batch["x"]
        return self.criterion(model((x - 73.0) / 90 if x.dtype == torch.uint8 else x), batch["y"])

    @torch.no_grad()
    def evaluate(self, model: nn.Module, columns: Columns) -> float:
        rows, device = len(columns["y"]), next(model.parameters()).device
        total = 0.0
        for start in range(0, rows, 512):
            batch = pad({name: values[start : start + 512] for name, values in columns.items()})
            total += self.loss(model, {name: x.to(device) for name, x in batch.items()}).item() * len(batch["y"])
        return total / rows

    def backward(self, model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        loss = self.loss(model, batch)
        loss.backward()
        return loss.detach()

    def stepper(self, model: nn.Module, step_size: float, steps: int, backward: Any = None) -> Callable[..., Tensor]:
        """One training step at each call, with the step size falling linearly to zero over `steps`."""
        optimizer, left = self.optimizer(model.parameters(), step_size), iter(range(steps, 0, -1))

        def step(batch: dict[str, Tensor]) -> Tensor:
            optimizer.param_groups[0]["lr"] = step_size * next(left) / steps
            optimizer.zero_grad()
            loss = (backward or self.backward)(model, batch)
            optimizer.step()
            return loss

        return step


_SGD = partial(torch.optim.SGD, momentum=0.9, fused=True)
_ADAM = partial(torch.optim.Adam, fused=True)

TASKS = {
    "housing": Task(housing, partial(mlp, 13, 128, 128, 1), nn.functional.mse_loss, _ADAM, 0.006, 20),
    "logistic": Task(fashion_mnist, partial(mlp, 784, 10), _cross_entropy, _SGD, 0.0338, 5),
    "mlp": Task(fashion_mnist, partial(mlp, 784, 256, 128, 10), _cross_entropy, _SGD, 0.04, 12),
    "lenet": Task(fashion_mnist, lenet, _cross_entropy, _SGD, 0.06, 6),
    "sst2": Task(sst2, partial(SentenceClassifier, WORDS), _cross_entropy, _ADAM, 0.045, 5, pad),
    "wikitext": Task(wikitext, partial(ByteTransformer, CONTEXT), _cross_entropy, _ADAM, 0.012, 4),
}
