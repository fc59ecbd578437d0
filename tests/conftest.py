import local_ray  # noqa: F401 (it must come before Ray)
import pytest


@pytest.fixture
def actors():
    """Shards made in this process have no worker whose end would stop their actors."""
    import ray
    from ranks import started

    yield
    while started:
        ray.kill(started.pop())
