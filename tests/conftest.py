"""Every test that takes `device` runs on the CPU and, where there is one, on the GPU. `-m gpu` picks the latter."""

import zlib

import pytest
import torch


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def _seed(request):
    """Gives each test random data of its own, the same on every run."""
    torch.manual_seed(zlib.crc32(request.node.nodeid.encode()))
