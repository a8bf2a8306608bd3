import os

import pytest

import autopar
from autopar import context
from autopar.engine.driver import compiler
from tests.backends import BACKENDS, ENVIRONMENTS, ON_GPU


def pytest_configure(config):
    """The tests' thousands of kernels stay out of the user's own cache, and every pass is verified."""
    os.environ.setdefault("AUTOPAR_CHECK_IR", "1")
    os.environ.setdefault("AUTOPAR_CACHE_DIR", str(config.rootpath / ".kernel_cache"))
    if not ON_GPU:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(autouse=True)
def fresh_context():
    context.set_context(
        mode=context.GRAPH_MODE, device_target="CPU", gpu_config={}, precompile_only=False, check_bprop=False
    )
    context.reset_auto_parallel_context()
    autopar.set_seed(0)


@pytest.fixture
def default_mode(fresh_context):
    """As in a script that sets no mode: Cells compile, but nobody asked for a graph."""
    del context._general.chosen["mode"]


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that are captured during the test."""
    found, capture = [], compiler.capture

    def recording(*arguments):
        captured = capture(*arguments)
        found.append(captured.graph)
        return captured

    monkeypatch.setattr(compiler, "capture", recording)
    return found


@pytest.fixture(params=["graph", "pynative"])
def mode(request, fresh_context):
    """Runs a test in both execution modes."""
    context.set_context(mode=context.GRAPH_MODE if request.param == "graph" else context.PYNATIVE_MODE)
    return request.param


@pytest.fixture(params=BACKENDS)
def backend(request, fresh_context, monkeypatch):
    """Runs a test, and any ranks that it starts, on both back ends."""
    for name, value in ENVIRONMENTS[request.param].items():
        monkeypatch.setenv(name, value)
    context.set_context()  # which reads the environment again
    return request.param
