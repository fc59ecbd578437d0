import copy
import io
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from models import mlp
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from ray_grab import OrderedSampler

ROWS = 403


def data(rows=ROWS):
    x = torch.randn(rows, 5, generator=torch.Generator().manual_seed(0))
    return TensorDataset(torch.arange(rows), x, x[:, :2].square())


def sampler_for(model=None, **options):
    torch.manual_seed(0)
    return OrderedSampler(
        data(), **{"batch_size": 16, "model": model or mlp(5, 12, 2), "lossfunc": nn.MSELoss(), **options}
    )


def one_pass(sampler, loader=None, after_step=None, step_size=0.02):
    loader = DataLoader(sampler.data_source, batch_sampler=sampler) if loader is None else loader
    optimizer, steps = torch.optim.SGD(sampler.model.parameters(), lr=step_size), []
    for ids, x, y in loader:
        optimizer.zero_grad()
        sampler.lossfunc(sampler.model(x), y).backward()
        sampler.step()
        optimizer.step()
        steps.append(ids.tolist())
        if after_step:
            after_step()
    return steps


@pytest.mark.parametrize(
    ("options", "figure", "most"),
    [
        ({}, "batch_noise", 0.75),
        ({"balance_type": "pair_balance"}, "run_noise", 0.5),
        ({"balance_type": "mean_balance"}, "run_noise", 0.5),
        ({"balance_type": "pair_balance", "prob_balance": True}, "run_noise", 0.5),
        ({"order_level": 2}, "batch_noise", 0.8),
    ],
)
def test_every_row_once_in_ever_new_and_balanced_orders(options, figure, most):
    sampler, orders = sampler_for(every=1, **options), set()
    for epoch in range(5):
        assert sampler.epoch == epoch and len(sampler) == 26
        steps = one_pass(sampler, step_size=0)
        assert len(steps) == 26 and sorted(np.concatenate(steps)) == list(range(ROWS))
        orders.add(str(steps))
    assert len(orders) == 5 and sampler.metrics()[figure] < most


@pytest.mark.parametrize("balance_type", ["tree_balance", "pair_balance"])
def test_an_order_planned_ahead_is_the_one_planned_on_demand(balance_type):
    sampler = sampler_for(every=3, balance_type=balance_type)
    for _ in range(6):
        sampler.metrics()
        other = sampler_for(copy.deepcopy(sampler.model), every=3, balance_type=balance_type)
        other.load_state_dict(sampler.state_dict())  # this plans its epoch there and then
        assert one_pass(other) == one_pass(sampler)


def test_default_arguments_train_and_drop_last_counts():
    sampler = OrderedSampler(data(9), model=mlp(5, 2), lossfunc=nn.MSELoss(), init_order_random=False)
    assert one_pass(sampler) == [[row] for row in range(9)] != one_pass(sampler)
    sampler = sampler_for(drop_last=True)
    assert [len(batch) for batch in one_pass(sampler)] == [16] * len(sampler)
    assert sampler.metrics()["rows_left_out"] == 3


def test_at_batch_level_whole_batches_move_and_no_layer_rule_is_needed():
    class Bare(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift = nn.Parameter(torch.zeros(2))

        def forward(self, x):
            return x[:, :2] * 0 + self.shift

    sampler = sampler_for(Bare(), batch_size=2, order_level=2)
    first, second = one_pass(sampler, step_size=0), one_pass(sampler, step_size=0)
    assert first != second and sorted(first) == sorted(second)
    assert sampler.metrics()["run_noise"] < 0.4


@pytest.mark.parametrize("persistent", [False, True])
def test_loader_workers_and_peeks_change_nothing(persistent):
    plain, sampler = sampler_for(), sampler_for()
    loader = DataLoader(data(), batch_sampler=sampler, num_workers=2, prefetch_factor=3, persistent_workers=persistent)
    for _ in range(3):
        next(iter(loader))
        assert one_pass(sampler, loader) == one_pass(plain)


def test_a_skip_without_step_behind_loader_workers_drops_the_sketches():
    sampler = sampler_for()
    loader = DataLoader(data(), batch_sampler=sampler, num_workers=1)
    one_pass(sampler, (batch for step, batch in enumerate(loader) if step != 3))
    with pytest.warns(UserWarning, match=r"Call step\(\) once for every batch"):
        one_pass(sampler)


@pytest.mark.parametrize("workers", [0, 2])
def test_resume_at_any_step_gives_the_same_rows_and_weights(workers):
    def run(sampler, after_step=None, workers=0):
        loader = DataLoader(data(), batch_sampler=sampler, num_workers=workers)
        steps = [step for _ in range(sampler.epoch, 3) for step in one_pass(sampler, loader, after_step)]
        return steps, [parameter.tolist() for parameter in sampler.model.parameters()]

    def save():
        saves.append(io.BytesIO())
        torch.save((sampler.model.state_dict(), sampler.state_dict()), saves[-1])

    expected, weights = run(sampler_for(batch_size=60))
    sampler, saves = sampler_for(batch_size=60), []
    save()
    assert run(sampler, save, workers) == (expected, weights)
    for done, file in enumerate(saves):
        model, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        other = sampler_for(batch_size=60)
        other.model.load_state_dict(model)
        other.load_state_dict(state)
        assert len(other) == 7 - done % 7
        assert run(other) == (expected[done:], weights)


def test_bad_arguments_are_refused():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter([])

    with pytest.raises(TypeError, match="map-style"):
        OrderedSampler(Stream(), model=mlp(5, 2))
    with pytest.raises(ValueError, match="model="):
        OrderedSampler(data())
    with pytest.raises(RuntimeError, match="no batch outstanding"):
        sampler_for().step()
    for options in ({"balance_type": "pair"}, {"order_level": 3}, {"prob_balance": True}, {"balance_typ": "x"}):
        with pytest.raises((ValueError, TypeError), match=next(iter(options))):
            sampler_for(**options)


def test_two_ranks_under_torchrun():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run(
        [*launcher, f"--master-port={port}", Path(__file__).with_name("two_ranks.py")], check=True, env=environment
    )
