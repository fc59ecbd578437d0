import gc
import os

import pytest

# At Ray's usual low priority, its workers would starve beside the other test process.
# So would any threads of one test, beside those that spin in another.
os.environ.update(HF_HUB_OFFLINE="1", RAY_worker_niceness="0", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
os.environ.update(TORCHINDUCTOR_VEC_ISA_OK="0")  # or Inductor compiles a trial program for each instruction set

import local_ray  # it must come before Ray

os.environ.update(local_ray.NO_NAME_SERVER)  # for process groups outside Ray too


def pytest_collection_finish():
    gc.freeze()  # Transformers collects garbage for every trainer, and so do some tests


@pytest.fixture
def actors():
    """Shards made in this process have no worker whose end would stop their actors."""
    import ray
    from ranks import started

    yield
    while started:
        ray.kill(started.pop())
