"""Every Python block in the README and in doc/ runs."""

import re
from pathlib import Path

import numpy as np
import pytest
import ray
import torch
from models import mlp
from ranks import started

import ray_grab
from ray_grab import GraBDataConfig

ROOT = Path(__file__).parents[2]
BLOCKS = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("doc/*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE))
}


@pytest.mark.parametrize("page", BLOCKS)
def test_page(page, tmp_path, monkeypatch):
    """A fragment from a training loop gets a real shard, made from the page's latest `config`."""
    monkeypatch.chdir(tmp_path)
    x = np.random.default_rng(0).random((300, 4), np.float32)
    rows = [{"id": i, "x": x[i], "y": x[i, :1], "tokens": 1 + i % 50, "language": i % 7 // 5} for i in range(300)]
    model, delivered = mlp(4, 8, 1), []

    def train_step(batch):
        delivered.append(len(batch["x"]))
        torch.nn.functional.mse_loss(model(batch["x"]), batch["y"]).backward()

    names = {"config": GraBDataConfig(), "model": model, "train_step": train_step}
    used = None
    for block in BLOCKS[page]:
        if "shard." in block and "get_dataset_shard" not in block and names["config"] is not used:
            used = names["config"]
            names["shard"] = used.configure({"train": ray.data.from_items(rows)}, 1, None, None)[0]["train"]
            started.append(names["shard"]._spec.coordinator)
        exec(compile(block, page, "exec"), names)
    assert bool(delivered) == any("train_step(" in block for block in BLOCKS[page])


def test_every_public_name_is_in_the_api_page():
    text = (ROOT / "doc" / "api.md").read_text("utf-8")
    assert [name for name in ray_grab.__all__ if name not in text] == []
