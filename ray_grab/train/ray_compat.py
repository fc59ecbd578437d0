"""Every private name of Ray's that ray_grab relies on. They are looked up by `check`, and when first used."""

from functools import cache
from pkgutil import resolve_name
from typing import Any

import ray
from ray.data import DataContext, DataIterator, ExecutionOptions, ExecutionResources
from ray.train import DataConfig

from ..data.ingest import Steps

OLDEST = 2, 58
_ORDERLY = {
    *("ReadFiles", "MapRows", "MapBatches", "Project", "Download"),
    *("Repartition", "StreamingRepartition", "Limit", "Union", "Zip"),
}
_POLICIES = "ray.data._internal.execution.backpressure_policy"
_NAMES = {
    "iterable": "ray.data.iterator:_IterableFromIterator",  # by which Train's Transformers integration knows a shard's
    "in_train_worker": "ray.train.utils:_in_ray_train_worker",
    "to_tensor": "ray.data.util.torch_utils:convert_ndarray_to_torch_tensor",
    "move_tensors": "ray.data.util.torch_utils:move_tensors_to_device",
    "pin_tensors": "ray.data.util.torch_utils:pin_tensors_to_memory",
    "worker": "ray._private.worker:global_worker",
    "actors": "ray._private.worker:global_worker.actors",
    "manager": "ray.train.v2._internal.data_integration.dataset_manager:DatasetManager",
    "options": "ray.train:DataConfig._resolve_execution_options",
    "copy": "ray.data:Dataset.copy",
    "bundles": "ray.data:Dataset.iter_internal_ref_bundles",
    "batches": "ray.data:DataIterator._iter_batches",
    "walk": "ray.data._internal.logical.interfaces:Operator.post_order_iter",
    "all_to_all": "ray.data._internal.logical.operators:AbstractAllToAll",
    "block_bytes": "ray.data.context:DEFAULT_TARGET_MAX_BLOCK_SIZE",
    "map_operator": "ray.data._internal.execution.operators.map_operator:MapOperator",
    "policy": f"{_POLICIES}:BackpressurePolicy",
    "policies": f"{_POLICIES}:ENABLED_BACKPRESSURE_POLICIES",
    "policies_key": f"{_POLICIES}:ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY",
}


@cache
def private(name: str) -> Any:
    return resolve_name(_NAMES[name])


def check() -> None:
    """Refuse a Ray that is too old, or that lacks one of the names."""
    remedy = f"Install a Ray from {OLDEST[0]}.{OLDEST[1]} to 2.61, or upgrade ray_grab."
    if tuple(map(int, ray.__version__.split(".")[:2])) < OLDEST:
        raise RuntimeError(f"Ray {ray.__version__} is too old for ray_grab. {remedy}")
    for name in _NAMES.values():
        try:
            resolve_name(name)
        except (ImportError, AttributeError) as error:
            raise RuntimeError(f"ray_grab does not know Ray {ray.__version__}, which lacks {name}. {remedy}") from error


class PublicIterator(DataIterator):
    """A `DataIterator` that needs only the public `iter_batches`."""

    def _iter_batches(self, **options: Any) -> Any:  # type: ignore[override]
        """Ray's TensorFlow and JAX iterators are built on this."""
        collate = options.pop("_collate_fn", None)
        batches = self.iter_batches(**options)
        return batches if collate is None else private("iterable")(lambda: map(collate, batches))

    def _to_ref_bundle_iterator(self) -> Any:
        raise NotImplementedError("An ordered shard differs in each epoch. Call materialize() on the dataset instead.")


def trainer_datasets() -> list[str] | None:
    """Inside `DataConfig.configure`, which is shown one dataset at a time: the names of all. None outside Train."""
    actor = private("worker").actors.get(private("worker").actor_id) if ray.is_initialized() else None
    return list(actor._datasets) if actor and type(actor).__name__ == "DatasetManager" else None


def steps_of(dataset: ray.data.Dataset) -> Steps:
    steps = list(dataset._logical_plan.dag.post_order_iter())
    kinds = [type(step).__name__ for step in steps]
    sources = [kind for kind in kinds if kind in ("InputData", "ListFiles", "Read") or kind.startswith("From")]
    shuffled = any(getattr(step, "shuffle", None) for step in steps)
    return Steps(
        computes=bool(set(kinds) - {*sources, "ReadFiles"}) or "Read" in kinds,
        keeps_order=not shuffled and set(kinds) <= {*sources, *_ORDERLY},
        streams=len(sources) < 2 and not any(isinstance(step, private("all_to_all")) for step in steps),
    )


def own_copy(dataset: ray.data.Dataset) -> ray.data.Dataset:
    """A copy whose context can be changed."""
    return ray.data.Dataset.copy(dataset, _deep_copy=True)


def execution_options(config: DataConfig, name: str) -> ExecutionOptions:
    return config._resolve_execution_options(name)


def throttle(context: DataContext, share: float, block_bytes: int) -> None:
    """Ray gets a quarter of the `share`. The rest is for the backlog, and for blocks on their way to the stores."""

    class BoundedBacklog(private("policy")):  # type: ignore[misc]
        """Starts a task only if all that may have to wait for the oldest one fits within the limit.

        While an ordered read waits for a slow task, Ray lifts its limit for the later ones, whose output piles up.
        """

        def can_add_input(self, op: Any) -> bool:
            if not isinstance(op, private("map_operator")):
                return True
            each = op.metrics.average_bytes_outputs_per_task
            return op.num_active_tasks() * (private("block_bytes") if each is None else each) <= bound

    context.target_max_block_size = block_bytes
    limits = context.execution_options.resource_limits
    bound = min(limits.object_store_memory, share / 4)
    context.execution_options.resource_limits = ExecutionResources.for_limits(
        limits.cpu, limits.gpu, bound, limits.memory
    )
    key = private("policies_key")
    context.set_config(key, [*context.get_config(key, private("policies")), BoundedBacklog])
