"""Whole-run time and peak memory of OrderedSampler against a plain reshuffle, in one process.

They take turns, an epoch each, so that a slow spell of the machine falls on all.
`benchmarks.watching` measures the same through Ray.
"""

import copy
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from sources import Columns
from tasks import Task
from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler

from ray_grab import OrderedSampler

from .common import arguments, publish, seconds
from .workloads import ALL, WORKLOADS, workload

# The sampler's options. By default sketching is rare where it does not help, as on random data.
CONTENDERS: dict[str, dict[str, Any] | None] = {"plain": None, "default": {}, "every_epoch": {"every": 1}}


class Rows(Dataset):
    """Gathers a batch at once, on the device: with slower loading the overhead would look smaller."""

    def __init__(self, columns: Columns, device: str) -> None:
        self.columns = {name: torch.tensor(values, device=device) for name, values in columns.items()}

    def __len__(self) -> int:
        return len(self.columns["y"])

    def __getitems__(self, rows: list[int]) -> dict[str, Tensor]:
        index = torch.tensor(rows).to(self.columns["y"].device, non_blocking=True)
        return {name: values.index_select(0, index) for name, values in self.columns.items()}


def epochs(task: Task, model: nn.Module, rows: Rows, options: dict[str, Any] | None, mode: str = "") -> Iterator[None]:
    """Yields once it is set up, and then after each epoch. With a `mode`, the model is compiled."""
    if options is None:
        sampler = BatchSampler(RandomSampler(rows), task.batch, False)
    else:
        sampler = OrderedSampler(rows, task.batch, model=model, **options)
    step = task.stepper(torch.compile(model, mode=mode) if mode else model, task.step_size, task.epochs * len(sampler))
    while True:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        yield
        for batch in DataLoader(rows, batch_sampler=sampler, collate_fn=lambda batch: batch):
            step(batch)
            if options is not None:
                sampler.step()


def peak_bytes(run: Callable[[], object], device: str) -> int:
    """The most that torch has allocated at one time."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        run()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return int(np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max())


def measure(name: str, args: Namespace) -> dict[str, object]:
    (task, columns), device, totals = workload(name, args.data), args.device, []
    with torch.device(device):
        model = task.model()
    rows, few = Rows(columns, device), Rows({key: x[: task.batch * 8] for key, x in columns.items()}, device)

    def short_run(options: dict[str, Any] | None) -> None:
        run = epochs(task, copy.deepcopy(model), few, options)
        next(run), next(run), next(run)

    short_run({})  # loads Numba and warms the libraries
    peaks = [peak_bytes(partial(short_run, options), device) for options in (None, {})]
    for _ in range(args.repeats):
        runs = [epochs(task, copy.deepcopy(model), rows, options, args.compile) for options in CONTENDERS.values()]
        for run in runs:
            next(run)
        times = [[seconds(partial(next, run)) for run in runs] for _ in range(task.epochs)]
        totals.append(np.mean(times[bool(args.compile) :], axis=0))  # without the epoch that compiles
    ratios = np.median([total / total[0] for total in totals], axis=0)
    return {
        "model": name,
        "plain_step_ms": np.median(totals, axis=0)[0] / -(-len(rows) // task.batch) * 1e3,
        **dict(list(zip(CONTENDERS, ratios, strict=True))[1:]),
        "plain_peak_mb": peaks[0] / 1e6,
        "added_peak_mb": (peaks[1] - peaks[0]) / 1e6,
    }


if __name__ == "__main__":
    args, results = arguments(__doc__, ALL, device="cpu", repeats=3, compile=""), []
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch._dynamo.config.skip_nnmodule_hook_guards = False  # or the copies would share the first one's compiled code
    for name in WORKLOADS[args.device] if args.only is ALL else args.only:
        results.append(measure(name, args))
        publish(results, args.out / f"overhead-{args.device}{args.compile and '-' + args.compile}.csv")
