import pytest

from rollyard.cluster.local import local_ray


@pytest.fixture(scope="package", autouse=True)
def ray_cluster():
    """Real Ray. It is told of more CPUs and GPUs than there may be, so that any placement fits."""
    with local_ray(6, {}, gpus=1):
        yield
