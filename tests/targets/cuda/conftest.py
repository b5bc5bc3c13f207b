"""What the tests of the CUDA device share."""

import gc

import pytest

from genericfunc import Target
from targets.backend import ask, get_device


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def device():
    return ask(get_device, Target("cuda"))


@pytest.fixture
def bytes_in_use(cupy, device):
    """Gives how many more bytes CuPy's pool has lent out than when the test began."""
    gc.collect()
    device.synchronize()
    before = cupy.get_default_memory_pool().used_bytes()
    return lambda: cupy.get_default_memory_pool().used_bytes() - before
