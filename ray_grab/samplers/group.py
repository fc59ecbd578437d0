"""The ranks of a plain PyTorch job, and calls that they make together."""

from collections.abc import Callable, Sized
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.utils.data import IterableDataset

from ..order.checks import whole


def place(world_size: int | None, rank: int | None) -> tuple[int, int]:
    """The given world size and rank, or those of the default process group."""
    if (world_size is None or rank is None) and not dist.is_initialized():
        raise ValueError("Pass the world size and the rank, or call torch.distributed.init_process_group first.")
    world_size = whole("The world size", dist.get_world_size() if world_size is None else world_size)
    rank = whole("rank", dist.get_rank() if rank is None else rank, 0)
    if rank >= world_size:
        raise ValueError(f"rank must be below the world size of {world_size}, got {rank}.")
    return world_size, rank


def length(dataset: Any) -> int:
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
        raise TypeError(
            f"A sampler orders rows by index, so it needs a map-style dataset with a length; "
            f"{type(dataset).__name__} is not one. For a stream, use Ray Data with GraBDataConfig."
        )
    if not len(dataset):
        raise ValueError("The dataset is empty, so there is nothing to order.")
    return len(dataset)


class Group:
    """All ranks of the default process group, or this process alone if there is none."""

    def __init__(self, timeout_s: float) -> None:
        self.size, self.rank = place(None, None) if dist.is_initialized() else (1, 0)
        self._timeout_s = timeout_s
        if self.size > 1:
            # A group of its own, so that these calls cannot be mistaken for the model's.
            self._group = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout_s))

    def ask(self, what: str, value: Any, answer: Callable[[list[Any]], list[Any]], limit_s: float | None = None) -> Any:
        """Rank 0 turns all ranks' values into one answer for each. Its error is raised on all."""
        if self.size == 1:
            return answer([value])[0]
        limit = timedelta(seconds=min(limit_s or self._timeout_s, self._timeout_s))
        try:
            dist.monitored_barrier(self._group, limit if self.rank == 0 else None, wait_all_ranks=True)
        except RuntimeError as error:
            raise RuntimeError(f"Every rank must call {what} at the same point. {error}") from error
        gathered: list[Any] = [None] * self.size
        dist.gather_object((what, value), gathered if self.rank == 0 else None, group=self._group, group_dst=0)
        answers, received = None, [None]
        if self.rank == 0:
            try:
                calls = [call for call, _ in gathered]
                if len(set(calls)) > 1:
                    raise RuntimeError(f"All ranks must make the same call, but by rank they made {calls}.")
                answers = answer([value for _, value in gathered])
            except Exception as error:
                answers = [error] * self.size
        dist.scatter_object_list(received, answers, group=self._group, group_src=0)
        if isinstance(received[0], Exception):
            raise received[0]
        return received[0]
