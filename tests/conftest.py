import os

import pytest

import autopar
from autopar import context


def pytest_configure(config):
    """The tests' thousands of kernels stay out of the user's own cache, and every pass is verified."""
    os.environ.setdefault("AUTOPAR_CHECK_IR", "1")
    os.environ.setdefault("AUTOPAR_CACHE_DIR", str(config.rootpath / ".kernel_cache"))


@pytest.fixture(autouse=True)
def fresh_context():
    context.set_context(
        mode=context.GRAPH_MODE, device_target="CPU", precompile_only=False, check_bprop=False
    )
    context.reset_auto_parallel_context()
    autopar.set_seed(0)


@pytest.fixture(params=["graph", "pynative"])
def mode(request, fresh_context):
    """Runs a test in both execution modes."""
    context.set_context(mode=context.GRAPH_MODE if request.param == "graph" else context.PYNATIVE_MODE)
    return request.param
