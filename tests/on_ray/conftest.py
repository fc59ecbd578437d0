import pytest
from local_ray import local_ray


@pytest.fixture(scope="package")
def ray_instance():
    with local_ray(num_cpus=6, object_store_memory=1_000_000_000):
        yield


@pytest.fixture(autouse=True)
def _one_node(ray_instance, actors):
    pass
