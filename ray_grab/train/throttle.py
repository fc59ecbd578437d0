"""Holding Ray Data's read of a dataset within a share of the object store."""

from typing import Any

from ray.data import DataContext, ExecutionResources
from ray.data._internal.execution import backpressure_policy as policies
from ray.data._internal.execution.operators.map_operator import MapOperator
from ray.data.context import DEFAULT_TARGET_MAX_BLOCK_SIZE


class _BoundedBacklog(policies.BackpressurePolicy):
    """Starts a task only if all that may have to wait for the oldest one fits within the limit.

    While an ordered read waits for a slow task, Ray lifts its limit for the later ones, whose output piles up.
    """

    def can_add_input(self, op: Any) -> bool:
        if not isinstance(op, MapOperator):
            return True
        each = op.metrics.average_bytes_outputs_per_task
        backlog = op.num_active_tasks() * (DEFAULT_TARGET_MAX_BLOCK_SIZE if each is None else each)
        return backlog <= self._data_context.execution_options.resource_limits.object_store_memory


def throttle(context: DataContext, share: float, block_bytes: int) -> None:
    """Ray gets a quarter of the `share`. The rest is for the backlog, and for blocks on their way to the stores."""
    context.target_max_block_size = block_bytes
    limits = context.execution_options.resource_limits
    bound = min(limits.object_store_memory, share / 4)
    context.execution_options.resource_limits = ExecutionResources.for_limits(
        limits.cpu, limits.gpu, bound, limits.memory
    )
    key = policies.ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY
    context.set_config(key, [*context.get_config(key, policies.ENABLED_BACKPRESSURE_POLICIES), _BoundedBacklog])
