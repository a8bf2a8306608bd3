"""The benchmarks reach into the engine, and no test times them. This keeps them from going stale unnoticed."""

import importlib
import pkgutil

import pytest

import benchmarks
from benchmarks import on_device, planning_speed
from benchmarks.contenders import AUTOPAR, EAGER, PEAK, compare, require_equal_losses
from benchmarks.workloads import FIRST_LOSSES, Case
from tests.backends import EXHAUSTIVE

PEERS = {"jax", "matplotlib", "torch", "transformers"}


def test_every_module_imports():
    for module in pkgutil.iter_modules(benchmarks.__path__):
        try:
            importlib.import_module(f"benchmarks.{module.name}")
        except ModuleNotFoundError as error:
            assert error.name in PEERS


def test_the_contenders_take_turns():
    reports = compare(Case("fc"), [AUTOPAR, PEAK], duration=0)  # which checks the first losses
    assert reports[AUTOPAR].loss == pytest.approx(FIRST_LOSSES["fc"][-1], rel=0.05)


def test_planning_is_timed_in_every_stage():
    step, inputs, cluster, _ = planning_speed.case("fc")
    assert len(planning_speed.measure(step, inputs, cluster, 2)) == len(planning_speed.COLUMNS)


def test_a_device_is_timed(monkeypatch, capsys):
    monkeypatch.setenv("AUTOPAR_TORCH_COMPILE", "0")
    case = Case("llama-small", batch=1 / 16, width=1 / 8, depth=1 / 4, length=1 / 8)
    on_device.run([case], on_device.contenders("torch")[: 5 if EXHAUSTIVE else 2], 0, is_cold=False)
    printed = capsys.readouterr().out  # The run has compared the losses.
    assert "tokens/s" in printed and "times the speed of" in printed


@pytest.mark.parametrize(
    ("workload", "losses"), [("llama", [6.0, 6.0, 6.0]), ("llama-small", [6.1, 5.8, 5.6])]
)
def test_unequal_losses_end_a_benchmark(workload, losses):
    with pytest.raises(SystemExit, match="PyTorch eager starts with"):
        require_equal_losses(Case(workload, batch=2), {AUTOPAR: [6.0, 5.8, 5.6], EAGER: losses})
