"""Which back end a job takes."""

import pytest

import autopar
from autopar import context
from autopar.engine.driver import devices
from tests.backends import ON_GPU
from tests.mpi import run_ranks

STEP = """
import sys, autopar
{setup}
print(autopar.jit(lambda x: x + 1)(autopar.Tensor([1])).item(), "torch" in sys.modules)
"""


def test_a_job_on_the_cpu_never_imports_pytorch():
    assert run_ranks(None, STEP.format(setup="import autopar.cli.commands.train")).stdout == "2 False\n"


@pytest.mark.parametrize("ask", ["autopar.set_device('GPU')", "autopar.set_context(device_target='GPU')"])
def test_without_a_gpu_the_job_warns_and_runs_on_the_cpu(ask):
    result = run_ranks(None, STEP.format(setup=ask), env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.stdout.startswith("2 ")
    assert "<string>:3: UserWarning: device_target='GPU' is accepted" in result.stderr
    assert "on the CPU, because" in result.stderr


def test_a_host_with_a_driver_is_told_to_install_the_extra(monkeypatch):
    monkeypatch.setattr(devices.ctypes, "CDLL", str)
    monkeypatch.setattr(devices.importlib.util, "find_spec", lambda name: None)
    assert "pip install 'autopar[gpu]'" in devices.why_no_gpu.__wrapped__()
    monkeypatch.setenv("AUTOPAR_BACKEND", "torch")
    with pytest.raises(ValueError, match=r"AUTOPAR_BACKEND is torch, but .* 'autopar\[gpu\]'"):
        devices.named_device()


def test_an_unknown_back_end_is_refused(monkeypatch):
    monkeypatch.setenv("AUTOPAR_BACKEND", "jax")
    context.set_context()
    with pytest.raises(ValueError, match="AUTOPAR_BACKEND should be one of cpu, torch, gpu, but is 'jax'"):
        autopar.jit(lambda x: x + 1)(autopar.Tensor([1]))


def test_ranks_on_different_back_ends_are_refused():
    script = """
        import os, autopar
        os.environ["AUTOPAR_BACKEND"] = ["cpu", "torch"][autopar.communication.get_rank()]
        autopar.set_auto_parallel_context(parallel_mode="auto_parallel", full_batch=True)
        autopar.nn.Dense(2, 2)(autopar.ops.ones((2, 2)))
    """
    result = run_ranks(2, script, check=False)
    assert result.returncode and "rank 1 began a step of Dense in PyTorch" in result.stderr


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU, and AUTOPAR_TEST_GPU=1")
def test_a_script_chooses_the_gpu():
    script = """
        import autopar, torch
        autopar.set_device("GPU", 0)
        print(torch.from_dlpack(autopar.jit(lambda x: x + 1)(autopar.Tensor([1]))).device)
        autopar.set_device("GPU", 100)
    """
    result = run_ranks(None, script, check=False, env={"AUTOPAR_TORCH_COMPILE": "0"})
    assert result.stdout == "cuda:0\n" and "device_id is 100, but it should be from 0 to" in result.stderr
