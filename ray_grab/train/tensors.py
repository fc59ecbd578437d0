"""The arguments of `iter_torch_batches`, as a recipe."""

from functools import partial
from typing import Any

import numpy as np
import ray.train.torch
import torch
from ray.data.collate_fn import ArrowBatchCollateFn, PandasBatchCollateFn, is_tensor_batch_type

from ..data.batches import Format, Recipe
from ..data.device import to_device
from ..sketch.tracing import tensors
from . import ray_compat

Dtypes = torch.dtype | dict[str, torch.dtype] | None

_ALIGN = 64  # bytes. A product's rounding depends on where its input starts, which timing or a resume would change


def _tensor(name: str, values: np.ndarray) -> torch.Tensor:
    if values.dtype.kind in "biufc":
        flags = values.flags
        tensor = torch.from_numpy(values if flags.c_contiguous and flags.writeable else values.copy())
        return tensor.clone() if tensor.data_ptr() % _ALIGN else tensor
    try:
        return ray_compat.private("to_tensor")(values)
    except (RuntimeError, TypeError) as error:
        remedy = "Drop it, or pass a collate_fn"
        if len(shapes := {getattr(value, "shape", None) for value in values}) > 1 and None not in shapes:
            remedy = (
                f"Its rows have the shapes {sorted(shapes)[:4]}, and a batch takes rows from all blocks. Pad them to "  # type: ignore[type-var]
                "one shape in the dataset, or in a collate_fn"
            )
        raise type(error)(f"Column {name!r} cannot become a tensor. {remedy}. {error}") from error


def torch_recipe(dtypes: Dtypes, device: Any, collate_fn: Any, pin_memory: bool) -> Recipe:
    if collate_fn is not None and dtypes is not None:
        raise ValueError("collate_fn cannot be used with dtypes. Convert the tensors inside collate_fn.")
    if collate_fn is not None and not callable(collate_fn):
        raise ValueError(f"collate_fn must be callable, got {collate_fn!r}.")
    if device == "auto":
        device = ray.train.torch.get_device() if ray_compat.private("in_train_worker")() else "cpu"
    device = torch.device(device or "cpu")
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    moves = device.type != "cpu"

    def collate(batch: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
        columns = {name: _tensor(name, values) for name, values in batch.items()}
        if dtypes is None:
            return columns
        return {name: x.to(dtypes[name] if isinstance(dtypes, dict) else dtypes) for name, x in columns.items()}

    def finish(batch: Any) -> Any:
        batch = (collate_fn or collate)(batch)
        if is_tensor_batch_type(batch):
            # This also joins chunks.
            batch = ray_compat.private("move_tensors")(batch, next(tensors(batch)).device if moves else device, False)
            batch = ray_compat.private("pin_tensors")(batch) if pin_memory and not moves else batch
        return batch

    move = partial(to_device, device=device) if moves else None
    if collate_fn is None and dtypes is None and not (moves or pin_memory):
        return Recipe("numpy", wrap=collate)
    if collate_fn is None:
        return Recipe("numpy", finish if pin_memory else collate, move=move)
    wanted: Format = "pyarrow" if isinstance(collate_fn, ArrowBatchCollateFn) else "numpy"
    return Recipe("pandas" if isinstance(collate_fn, PandasBatchCollateFn) else wanted, finish, True, move)
