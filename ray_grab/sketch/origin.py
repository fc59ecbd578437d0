"""Tracing a model's input back to the batch, and the rows of it, that it came from.

Delivered tensors carry a mark, and a view leads to its base. Any other input gets an anonymous mark,
which at least tells one tensor from another.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

_MARK = "_ray_grab_origin"
serials = itertools.count()


class Origin(NamedTuple):
    serial: int  # of the pass that delivered the tensor, or of the tensor itself if none did
    step: int | None
    version: int  # writing to a tensor voids its mark


def tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            if isinstance(item, Tensor):
                yield item
            else:
                yield from tensors(item)


def base_of(tensor: Tensor) -> Tensor:
    base = tensor._base
    return tensor if base is None else base


def mark(batch: Any, serial: int, step: int) -> None:
    for tensor in tensors(batch):
        base = base_of(tensor)
        if (base is tensor or base.numel() == tensor.numel()) and not base.is_inference():
            # A tensor that comes with several batches, such as a cached mask, belongs to none.
            base.__dict__[_MARK] = None if _MARK in base.__dict__ else (serial, step, base._version)


def trace(inputs: list[Tensor]) -> tuple[Origin, Tensor]:
    """The origin of the first delivered input, or else of the first one; and that input."""
    for tensor in inputs:
        base = base_of(tensor)
        found = base.__dict__.get(_MARK)
        if found is not None and found[1] is not None and found[2] == base._version:
            return Origin(*found), tensor
    base = base_of(inputs[0])
    version = 0 if base.is_inference() else base._version
    found = base.__dict__.get(_MARK)
    if found is None or found[2] != version:
        # A plain tuple, so that a saved tensor still loads with weights_only=True.
        found = base.__dict__[_MARK] = (next(serials), None, version)
    return Origin(*found), inputs[0]


def rows_in(tensor: Tensor, rows: int) -> tuple[int, int] | None:
    """The first row and the number of rows that `tensor` holds of a batch; None if they are scattered."""
    base = tensor._base
    if base is None or not base.ndim or len(base) != rows or rows == 1 or tensor.numel() == base.numel():
        return 0, rows
    stride = base.stride(0)
    for size, gap in zip(tensor.shape, tensor.stride(), strict=True):
        if gap == stride > 0:
            return (tensor.storage_offset() - base.storage_offset()) // stride, size
    return None
