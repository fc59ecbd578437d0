"""The models that the cost of watching is measured on. Large ones get random data, which times the same."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from models import resnet18
from sources import Columns
from tasks import TASKS, Task
from torch import Tensor, nn

WORKLOADS = {
    "cpu": ["logistic", "housing", "mlp", "lenet", "resnet18", "small-gpt2"],
    "cuda": ["housing", "flights", "resnet50", "bert", "gpt2"],
}
ALL = list(dict.fromkeys([*WORKLOADS["cpu"], *WORKLOADS["cuda"], *TASKS]))
_EPOCHS = {"logistic": 12, "housing": 20, "lenet": 12}
_STEPS = 48  # in an epoch of random data


class Pretrainable(nn.Module):
    """A model of Transformers with random weights. On a GPU it runs under bfloat16."""

    def __init__(self, kind: str, **config: Any) -> None:
        import transformers

        super().__init__()
        model = getattr(transformers, kind)
        self.net = model(model.config_class(**config)).to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=x.is_cuda):
            return self.net(x).logits.float()


def workload(name: str, folder: Path) -> tuple[Task, Columns]:
    rng = np.random.default_rng(0)

    def task(like: str, model: Callable[[], nn.Module], batch: int, epochs: int = 4) -> Task:
        return replace(TASKS[like], model=model, batch=batch, epochs=epochs, step_size=1e-4)

    def images(model: Callable[[], nn.Module], batch: int, side: int) -> tuple[Task, Columns]:
        x = np.frombuffer(rng.bytes(batch * _STEPS * 3 * side**2), np.uint8).reshape(-1, 3, side, side)
        return task("mlp", model, batch), {"x": x, "y": rng.integers(0, 10, len(x))}

    def language(batch: int, length: int, words: int, **shape: int) -> tuple[Task, Columns]:
        made = task(
            "wikitext", lambda: Pretrainable("GPT2LMHeadModel", vocab_size=words, use_cache=False, **shape), batch
        )
        return made, {key: rng.integers(0, words, (batch * _STEPS, length)) for key in "xy"}

    match name:
        case "resnet18":
            return images(resnet18, 32, 32)
        case "resnet50":
            return images(lambda: Pretrainable("ResNetForImageClassification", num_labels=1000), 128, 224)
        case "bert":
            columns = {"x": rng.integers(1, 30522, (64 * _STEPS, 128)), "y": rng.integers(0, 2, 64 * _STEPS)}
            return task("wikitext", lambda: Pretrainable("BertForSequenceClassification"), 64), columns
        case "gpt2":
            return language(16, 512, 50304)
        case "small-gpt2":
            return language(16, 64, 2048, n_embd=128, n_layer=4, n_head=4)
    return replace(TASKS[name], epochs=_EPOCHS.get(name, TASKS[name].epochs)), TASKS[name].load(folder)[0]
