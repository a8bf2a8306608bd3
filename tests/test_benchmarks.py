"""The benchmarks reach into the engine, and no test times them. This keeps them from going stale unnoticed."""

import importlib
import pkgutil

import pytest

import benchmarks
from benchmarks import planning_speed
from benchmarks.contenders import AUTOPAR, PEAK, compare
from benchmarks.workloads import FIRST_LOSSES, Case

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
