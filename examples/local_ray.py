"""Starts Ray on this machine alone, contacting nothing outside it. Import this module before Ray.

Without these settings Ray probes a public address and cloud metadata addresses at start-up.
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

os.environ.update(
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="disabled:",
    GLOO_SOCKET_IFNAME="lo0" if os.uname().sysname == "Darwin" else "lo",
    RAY_TRAIN_HEALTH_CHECK_INTERVAL_S="0.5",
)

import ray
import ray.data
from ray.cluster_utils import Cluster

# With more logical than real CPUs, Ray otherwise keeps stopping and starting its workers.
SYSTEM_CONFIG = {"kill_idle_workers_interval_ms": 0}
# torch.distributed would ask one about the loopback address. Models must be downloaded before Ray starts.
NO_NAME_SERVER = {"RES_OPTIONS": "attempts:0"}
# One for the whole process, because Ray writes its access token there only once.
_HOME = tempfile.TemporaryDirectory()


@contextmanager
def private_home() -> Iterator[None]:
    """A home folder whose cluster config stops the metadata probe. Ray Train keeps its results there."""
    # Workers also get this process's import path, so that they find the modules beside a script.
    path = os.pathsep.join(sys.path)
    with patch.dict(os.environ, HOME=_HOME.name, PYTHONPATH=path, **NO_NAME_SERVER):
        Path(_HOME.name, "ray_bootstrap_config.yaml").write_text("{}")
        yield


@contextmanager
def local_ray(num_cpus: int = 4, **options: Any) -> Iterator[None]:
    with private_home():
        ray.init(
            address="local",
            num_cpus=num_cpus,
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
            _system_config=dict(SYSTEM_CONFIG),
            **options,
        )
        ray.data.DataContext.get_current().enable_progress_bars = False
        try:
            yield
        finally:
            ray.shutdown()


@contextmanager
def local_cluster(nodes: int = 3, system_config: dict[str, Any] | None = None, **options: Any) -> Iterator[Cluster]:
    """Several nodes on this machine. Each has one `seat`, and its number as the label `place`."""
    with private_home():
        cluster = Cluster()
        try:
            for place in range(nodes):
                head = {"include_dashboard": False, "_system_config": SYSTEM_CONFIG | (system_config or {})}
                own = {"num_cpus": 2, "resources": {"seat": 1}, "labels": {"place": str(place)}, **options}
                cluster.add_node(node_ip_address="127.0.0.1", **own, **({} if place else head))
            ray.init(address=cluster.address, _node_ip_address="127.0.0.1")
            ray.data.DataContext.get_current().enable_progress_bars = False
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
