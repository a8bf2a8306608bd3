"""Which errors rule out a candidate of the stage search, and which end it."""

import functools

import pytest

from autopar.engine.passes.grad_accumulation import accumulating
from autopar.engine.passes.loop_phases import phased
from autopar.engine.planner.memory.fit import Problem, fit
from autopar.engine.planner.pipeline import estimates, stage_search
from autopar.engine.planner.pipeline.megatron import or_megatron
from autopar.engine.planner.pipeline.timing import step_seconds
from autopar.engine.planner.search.presets import SearchSpace
from autopar.engine.sharding.cluster import Cluster, Link
from autopar.engine.sharding.constraints import ConstraintError
from tests.engine.planner.search.test_search import mlp_step

SLOW = Cluster(link=Link(8, 0.2))


def raising(error):
    def function(*_):
        raise error

    return function


def fastest(fit_stage, sketch=None):
    graph = phased(accumulating(mlp_step([512] * 17, 512), 8))
    return stage_search.StageSearch(graph, 4, SLOW).fastest(
        fit_stage, lambda: fit(Problem(graph, 4, SLOW)), sketch
    )


def fit_stage(stage, devices):
    return fit(Problem(stage.graph, devices, SLOW))


def test_an_unmet_constraint_only_rules_out_its_candidate():
    assert fastest(fit_stage).stage_count > 1
    assert fastest(raising(ConstraintError("too few ranks"))).stage_count == 1


def test_another_error_in_a_stage_gets_through():
    with pytest.raises(RuntimeError, match="the compiler failed"):
        fastest(raising(RuntimeError("the compiler failed")))


def test_another_error_in_the_sampled_layers_gets_through(monkeypatch):
    monkeypatch.setattr(estimates, "_LARGE", 0)
    assert fastest(fit_stage, raising(ConstraintError("too few ranks"))).stage_count > 1
    with pytest.raises(RuntimeError, match="the search failed"):
        fastest(fit_stage, raising(RuntimeError("the search failed")))


def test_megatrons_layout_replaces_only_slower_stages():
    def fit_in(stage, devices, space):
        return fit(Problem(stage.graph, devices, SLOW), space.strategy, layout=space.layout)

    search = stage_search.StageSearch(phased(accumulating(mlp_step([256] * 5, 8), 4)), 4, SLOW)
    slow = search.as_asked(2, functools.partial(fit_in, space=SearchSpace("zero3")))
    better = or_megatron(slow, SearchSpace(), fit_in)
    assert step_seconds(better) < step_seconds(slow) and better.fullest.axes == ("tensor",)
    assert or_megatron(better, SearchSpace(), fit_in) is better
    assert or_megatron(slow, SearchSpace(), lambda *_, space: raising(ConstraintError("too few"))()) is slow
