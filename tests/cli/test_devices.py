"""`autopar train` and `generate` on the PyTorch back end, against the CPU's."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.backends import ENVIRONMENTS, EXHAUSTIVE, ON_GPU
from tests.cli.commands.test_train import losses_of
from tests.cli.helpers import autopar, command

SMALL = Path(__file__).parent / "fixtures/job-v1.toml"
SHORT = [
    "--set",
    "train.steps=4",
    "model.dtype=float32",
    "checkpoint.every=2",
    "checkpoint.keep=0",
    "data.held_out=0.002",
    "sample.length=0",
]
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "AUTOPAR_BACKEND": ""}


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    run = tmp_path_factory.mktemp("cpu")
    out, _ = autopar("train", "gpt-tiny", "-n", 1, "--out", run, *SHORT, env=NO_GPU)
    assert "\nDevice: the CPU, because " in out
    return run


@pytest.mark.parametrize(
    "changes",
    [["parallel.strategy=zero3"], ["parallel.stages=3", "train.accumulate=4"]]
    + [["parallel.strategy=auto"]] * EXHAUSTIVE,
    ids=" ".join,
)
def test_pytorch_gives_the_cpus_losses(on_cpu, tmp_path, changes):
    out, _ = command(
        "train", "gpt-tiny", "-n", 3, "--out", tmp_path, *SHORT, *changes, env=ENVIRONMENTS["torch"]
    )
    assert ("Device: NVIDIA" if ON_GPU else "Device: the CPU through PyTorch") in out
    np.testing.assert_allclose(losses_of(tmp_path), losses_of(on_cpu), atol=1e-4)


@pytest.mark.skipif(not EXHAUSTIVE, reason="compiles with Inductor")
def test_a_compiled_job_with_dropout_gives_the_cpus_losses(tmp_path):
    for kind in ("cpu", "inductor"):
        flags = ["--out", tmp_path / kind, "--verify", "--set", "sample.length=0", "model.dtype=float32"]
        command("train", SMALL, *flags, env=ENVIRONMENTS[kind])
    np.testing.assert_allclose(losses_of(tmp_path / "inductor"), losses_of(tmp_path / "cpu"), atol=1e-4)


def test_a_run_goes_on_with_another_back_end_and_rank_count(on_cpu, tmp_path):
    run = shutil.copytree(on_cpu, tmp_path / "run")
    shutil.rmtree(max((run / "checkpoints").iterdir()))
    out, _ = command(
        "train", "--resume", run, "-n", 2, "--set", "checkpoint.every=3", env=ENVIRONMENTS["torch"]
    )
    assert "after step 2" in out
    shutil.rmtree(max((run / "checkpoints").iterdir()))
    out, _ = command("train", "--resume", run, "-n", 3, "--device", "cpu")
    assert "after step 3" in out and "Device: the CPU, as --device asks" in out
    np.testing.assert_allclose(losses_of(run), losses_of(on_cpu), atol=1e-4)


def test_both_back_ends_write_the_same_text(on_cpu):
    (first, said), (second, _) = (
        autopar("generate", on_cpu, "--length", 20, env=env) for env in (NO_GPU, ENVIRONMENTS["torch"])
    )
    assert first == second and len(first) > 10 and said.startswith("Device: the CPU, because ")


def test_asking_for_a_gpu_without_one_is_an_error(on_cpu, tmp_path):
    for words in (["train", SMALL, "--out", tmp_path / "run"], ["generate", on_cpu]):
        out, err = autopar(*words, "--device", "gpu", env=NO_GPU, status=2)
        assert "--device gpu: no GPU can be used, because" in err and not out
    assert not (tmp_path / "run").exists()
