"""Many contenders in one TorchTrainer run, each with a dataset and a config of its own.

Ray configures a dataset when the loop first asks for it, so each contender still pays for its own start-up.
"""

from collections.abc import Callable
from typing import Any

import local_ray  # noqa: F401 (it must come before Ray)

# isort: split
import torch
from ray.data import Dataset
from ray.train import DataConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

from ray_grab import GraBDataConfig

WORKERS = 2
ON_THREE_NODES: dict[str, Any] = {"workers": 3, "resources_per_worker": {"CPU": 1, "seat": 1}}
ON_DEVICE: dict[str, dict[str, Any]] = {"cpu": {}, "cuda": {"workers": 1, "use_gpu": True}}

Entry = tuple[Dataset, dict[str, Any] | None]  # with GraBDataConfig's options, or None for stock Ray


class _Router(DataConfig):
    def __init__(self, options: dict[str, dict[str, Any] | None]) -> None:
        super().__init__()
        self._configs = {
            name: DataConfig() if each is None else GraBDataConfig(datasets_to_order=[name], **each)
            for name, each in options.items()
        }

    def configure(self, datasets: dict[str, Dataset], *args: Any, **kwargs: Any) -> Any:
        (name,) = datasets
        return self._configs[name].configure(datasets, *args, **kwargs)


def fit(
    loop: Callable[[], Any],
    entries: dict[str, Entry],
    workers: int = WORKERS,
    run: RunConfig | None = None,
    **scaling: Any,
) -> Any:
    """What `loop` returns on rank 0."""

    def worker() -> Any:
        torch.set_num_threads(1)
        torch.set_flush_denormal(True)
        return loop()

    trainer = TorchTrainer(
        worker,
        scaling_config=ScalingConfig(num_workers=workers, **scaling),
        run_config=run,
        datasets={name: dataset for name, (dataset, _) in entries.items()},
        dataset_config=_Router({name: options for name, (_, options) in entries.items()}),
    )
    return trainer.fit().return_value
