"""The config that users pass to their trainer."""

import inspect
import math
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import ray
from ray.data import DataIterator, Dataset
from ray.data.dataset import MaterializedDataset
from ray.train import DataConfig
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..data.background import Spreader
from ..data.columns import Cost, Wanted
from ..data.feed import Feed
from ..data.ingest import Ingest, capacities, stored_block_bytes
from ..data.preprocess import Preprocess, Transform
from ..data.sites import SPREAD_ROWS, Sites
from ..epochs.messages import TIMEOUT_S
from ..order import checks
from ..order.checks import positive, whole
from ..order.compiling import compile_ahead
from ..order.mix import Mixer, UniMax
from ..order.planner import Planner
from ..order.rules import Rule, resolve
from ..order.sketches import default_dim
from ..order.thinning import Thin
from . import ray_compat
from .coordinator import Coordinator
from .shard import OrderedShard, ShardSpec

_PLAN_BYTES_PER_ROW = 64  # besides the sketch
_MAX_STREAM_ROWS = 2**20


class GraBDataConfig(DataConfig):
    """Delivers some datasets in gradient-balanced order, and all others as `DataConfig` does.

    Args:
        datasets_to_order: Their names.
        balance: `"tree"`, `"pair"`, `"mean"`, `"random"`, or a rule such as `PairBalance(probabilistic=True)`.
        seed: Of the order, and of the preprocessor's `rng`.
        per_epoch_preprocessor: A `ray.data.Preprocessor` that needs no fitting, or a function from a dict
            of NumPy arrays to another, which may take `rng`. It is applied to every row in every epoch.
        max_object_store_memory_fraction: `None` keeps the rows in the object store. A number in (0, 1]
            streams them from local disk within that share of it.
        cost: A column, or a function of a batch, giving each row's cost. Ranks then get equal work.
        group_size: How many rows are sorted by cost together, so that a batch holds similar ones.
        mix: How much to draw from each source.
        thin: Draw only a share of the rows in each epoch, by the size of their gradients.
        id_column: Identifies rows across versions of the dataset, for `warm_start`.
        reread: Whether a lazy dataset is run again for each epoch. `None`: if its transforms prove to be random.
        stream_first_epoch: Train on the first epoch, in the stored order, while it is being read.
        ranks_per_replica: How many consecutive ranks share one replica of the model, and so get the same batches.
        timeout_s: How long a rank waits for another to finish an epoch.
        stock_options: The arguments of `DataConfig`.
    """

    _spread_rows = SPREAD_ROWS

    def __init__(
        self,
        *,
        datasets_to_order: list[str] | tuple[str, ...] = ("train",),
        balance: str | Rule = "tree",
        seed: int = 0,
        per_epoch_preprocessor: Transform | None = None,
        max_object_store_memory_fraction: float | None = None,
        cost: Cost | None = None,
        group_size: int | None = None,
        mix: UniMax | None = None,
        thin: Thin | None = None,
        id_column: str | None = None,
        reread: bool | None = None,
        stream_first_epoch: bool = False,
        ranks_per_replica: int = 1,
        timeout_s: float = TIMEOUT_S,
        **stock_options: Any,
    ) -> None:
        ray_compat.check()
        unknown = set(stock_options) - set(inspect.signature(DataConfig).parameters)
        if unknown:
            known = [name for kind in (GraBDataConfig, DataConfig) for name in inspect.signature(kind).parameters]
            raise TypeError(f"Unknown option(s) {sorted(unknown)}. Use {[n for n in known if n != 'stock_options']}.")
        super().__init__(**stock_options)
        if not isinstance(datasets_to_order, list | tuple) or not all(isinstance(n, str) for n in datasets_to_order):
            raise ValueError(f"datasets_to_order must be a list of names, got {datasets_to_order!r}.")
        for name in datasets_to_order:
            split = stock_options.get("datasets_to_split", "all")
            if split != "all" and name not in split:
                raise ValueError(f"An ordered dataset is split over the workers: add {name!r} to datasets_to_split.")
            if name in (stock_options.get("dataset_checkpoint_configs") or ()):
                raise ValueError(
                    f"Remove {name!r} from dataset_checkpoint_configs: an ordered shard has its own "
                    "state_dict() and load_state_dict()."
                )
        fraction = max_object_store_memory_fraction
        fraction = None if fraction is None else checks.share("max_object_store_memory_fraction", fraction)
        if cost is not None and not isinstance(cost, str) and not callable(cost):
            raise ValueError(f"cost must be a column name or a function of a batch, got {cost!r}.")
        if group_size is not None and cost is None:
            raise ValueError("group_size groups rows by their cost. Pass cost=... too.")
        if mix is not None and not isinstance(mix, UniMax):
            raise ValueError(f"mix must be a UniMax, got {mix!r}.")
        if thin is not None and not isinstance(thin, Thin):
            raise ValueError(f"thin must be a Thin, got {thin!r}.")
        if thin is not None and mix is not None:
            raise ValueError("mix and thin both choose an epoch's rows. Leave out one of them.")
        if id_column is not None and not isinstance(id_column, str):
            raise ValueError(f"id_column must be a column name, got {id_column!r}.")
        if not isinstance(reread, bool | None):
            raise ValueError(f"reread must be True, False or None, got {reread!r}.")
        if not isinstance(stream_first_epoch, bool):
            raise ValueError(f"stream_first_epoch must be True or False, got {stream_first_epoch!r}.")
        if stream_first_epoch and (cost is not None or mix is not None or thin is not None):
            raise ValueError(
                "cost, mix and thin need all rows before the first step. Leave them out, or stream_first_epoch."
            )
        self._reread, self._stream, self._thin = reread, stream_first_epoch, thin
        self._ordered, self._rule, self._seed = list(datasets_to_order), resolve(balance), whole("seed", seed, 0)
        self._per_replica = whole("ranks_per_replica", ranks_per_replica)
        self._group_size = None if group_size is None else whole("group_size", group_size)
        self._fraction, self._mix, self._timeout_s = fraction, mix, positive("timeout_s", timeout_s)
        source, size = (mix.column, mix.size) if mix else (None, None)
        self._wanted = Wanted(cost, source, size, id_column, thin.weight_column if thin else None)
        # Ray Train takes longer to start than this does, and the coordinator will run on this node.
        compile_ahead(self._rule, cost is not None)
        transform = per_epoch_preprocessor
        self._preprocess = None if transform is None else Preprocess.of(transform, self._seed)

    def configure(
        self,
        datasets: dict[str, Dataset],
        world_size: int,
        worker_handles: Any,
        worker_node_ids: list[str] | None,
        **kwargs: Any,
    ) -> list[dict[str, DataIterator]]:
        names = ray_compat.trainer_datasets()
        for name in self._ordered:
            if names is not None and name not in names:
                raise ValueError(
                    f"There is no dataset {name!r} to order: the trainer has {names}. "
                    "Name the training set in GraBDataConfig(datasets_to_order=[...])."
                )
        if world_size % self._per_replica:
            raise ValueError(f"ranks_per_replica={self._per_replica} must divide the number of workers, {world_size}.")
        others = {name: dataset for name, dataset in datasets.items() if name not in self._ordered}
        shards = super().configure(others, world_size, worker_handles, worker_node_ids, **kwargs)
        here = ray.get_runtime_context().get_node_id()
        for name in datasets.keys() - others.keys():
            # It starts while the dataset is read, beside Train's controller: losing this node ends the run anyway.
            actor = Coordinator.options(scheduling_strategy=NodeAffinitySchedulingStrategy(here, soft=False))  # type: ignore[attr-defined]
            coordinator = actor.remote(world_size, self._per_replica, self._timeout_s)
            try:
                spec = self._set_up(name, datasets[name], world_size, worker_node_ids or [here], coordinator)
            except BaseException:
                ray.kill(coordinator)
                raise
            for rank in range(world_size):
                shards[rank][name] = OrderedShard(replace(spec, rank=rank))
        return shards

    def _set_up(self, name: str, dataset: Dataset, ranks: int, workers: list[str], coordinator: Any) -> ShardSpec:
        """`workers` has each rank's node."""
        nodes = list(dict.fromkeys(workers))  # in the ranks' order, since their ids are new in every cluster
        seats = np.array([nodes.index(node) for node in workers[:: self._per_replica]])
        dataset, steps = ray_compat.own_copy(dataset), ray_compat.steps_of(dataset)
        options = ray_compat.execution_options(self, name)
        options.label_selector = options.label_selector or dataset.context.execution_options.label_selector
        dataset.context.execution_options = options
        share = self._fraction and self._fraction * float(min(capacities(nodes)))
        if share is not None:
            ray_compat.throttle(dataset.context, share, stored_block_bytes(share))
        lazy = steps.computes or (self._reread is True and not isinstance(dataset, MaterializedDataset))
        central = {
            "cost": self._wanted.cost,
            "mix": self._mix,
            "id_column": self._wanted.id,
            "stream_first_epoch": self._stream,
            "the pair and mean rules": self._rule.follows_last_order,
        }
        ingest = Ingest(
            name=name,
            dataset=dataset,
            steps=steps,
            ranks=ranks,
            nodes=nodes,
            seats=seats if 1 < len(nodes) <= len(workers) == ranks else None,
            central=[option for option, value in central.items() if value],
            wanted=self._wanted,
            share=share,
            timeout_s=self._timeout_s,
            planner=partial(self._planner, share),
        )
        ingest.start(coordinator, again=lazy or self._stream)
        first = None if self._stream else ingest.read()
        # Until a streamed read ends, the length of its sketches is chosen as for a million rows.
        planner = first.planner if first else Planner(1_000_000, self._rule, self._seed)
        ray.get(
            coordinator.set_up.remote(
                planner, [ray.put(ingest)], Sites(ingest.stores, self._spread_rows), first, self._reread, lazy
            )
        )
        feed = Feed(self._preprocess, Spreader(ranks, 4 if share else 16, options.label_selector), self._wanted.weight)
        settings = {
            "kind": "OrderedShard",
            "seed": self._seed,
            "balance": [type(self._rule).__name__, asdict(self._rule)],
            "group_size": self._group_size,
            "mix": self._mix and asdict(self._mix),
            "thin": self._thin and [self._thin.keep, self._thin.correction],
            "id_column": self._wanted.id,
        }
        needs = self._rule.needs_sketches
        return ShardSpec(name, coordinator, feed, 0, ranks, self._per_replica, needs, settings, dataset.context)

    def _planner(self, share: float | None, count: int, size_bytes: int, columns: pa.Table) -> Planner:
        wanted, mixer, stream_rows = self._wanted, None, None
        if self._mix is not None:
            mixer = Mixer(self._mix, wanted.sources(columns), wanted.amounts("size", columns), self._seed)
        if share is not None:
            fitting = share / 2 / (size_bytes / count + default_dim(count) + _PLAN_BYTES_PER_ROW)
            # A power of two, so that a few bytes more or less of object store leave the order as it is.
            stream_rows = min(2 ** int(math.log2(max(fitting, 1))), _MAX_STREAM_ROWS)
        return Planner(
            count,
            self._rule,
            self._seed,
            wanted.amounts("cost", columns),
            self._group_size,
            mixer,
            stream_rows,
            thin=self._thin,
        )
