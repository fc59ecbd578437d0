"""What only a GPU can show. The sketch tests also repeat themselves on one."""

import numpy as np
import pytest
import ray
import torch
from local_ray import local_ray
from models import mlp
from ray.train.torch import prepare_model
from sketching import Rig, assert_close, oracle

from benchmarks.trainer import fit
from ray_grab import Thin

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("how", ["reduce-overhead", "side stream", "busy device"])
def test_sketches_are_right(how):
    torch.manual_seed(0)
    model, x, busy = mlp(6, 9, 9, 2).cuda(), torch.randn(400, 6).cuda(), torch.randn(4096, 4096).cuda()
    expected = oracle(model, list(model[1::2]), lambda x: model(x).sin().mean(), [x])
    rig, run = Rig(model), torch.compile(model, mode=how) if how == "reduce-overhead" else model
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if how == "side stream" else None):
        for (batch,) in rig.batches(x, size=4):
            model.zero_grad()
            if how != "reduce-overhead":
                busy @ busy  # the host runs ahead of the device
            run(batch).sin().mean().backward()
    assert_close(rig.matrix(), expected)


def test_a_trainer_gets_each_row_once_on_its_gpu_and_a_better_order():
    x = np.random.default_rng(0).standard_normal((6000, 6), np.float32)

    def loop():
        found = {}
        for name in ("plain", "thinned"):
            model, shard = prepare_model(mlp(6, 16, 1)), ray.train.get_dataset_shard(name)
            shard.watch(model, every=1)
            busy, epochs = torch.randn(2048, 2048).cuda(), []
            for _ in range(4):
                kept = []
                for batch in shard.iter_torch_batches(batch_size=32):
                    assert all(column.is_cuda for column in batch.values())
                    busy @ busy
                    ((model(batch["x"])[:, 0] - batch["x"][:, 0]).square() * batch.get("w", 1)).mean().backward()
                    kept.append((batch["id"].clone(), batch["x"].clone()))
                epochs.append([torch.cat(column).cpu().numpy() for column in zip(*kept, strict=True)])
            found[name] = epochs, shard.metrics()
        return found

    with local_ray():
        rows = ray.data.from_items([{"id": row, "x": x[row]} for row in range(len(x))], override_num_blocks=3)
        found = fit(loop, {"plain": (rows, {}), "thinned": (rows, {"thin": Thin(0.5, "w")})}, 1, use_gpu=True)
    for name, (epochs, _) in found.items():
        for ids, values in epochs:
            assert len(set(ids)) == len(ids) == (6000 if name == "plain" else 3000) and (values == x[ids]).all()
    assert found["plain"][1]["rows_without_sketch"] == 0 and found["plain"][1]["batch_noise"] < 0.5
