from dataclasses import replace

import numpy as np
import pytest

import autopar
from autopar.engine.driver import compiler
from autopar.engine.ir.tags import Phase


def compile_with_a_faulty_pass(monkeypatch, **tags):
    simplify = compiler.simplify

    def faulty(*arguments):
        graph = simplify(*arguments)
        first, *rest = graph.nodes
        return replace(graph, nodes=(replace(first, tags=replace(first.tags, **tags)), *rest))

    monkeypatch.setattr(compiler, "simplify", faulty)
    return autopar.jit(lambda x: (x * x).sum())(autopar.Tensor(np.ones(3, np.float32)))


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({"is_remat": True}, "rematerialized outside the backward pass"),
        ({"trip_count": 2}, "runs 2 times"),
        ({"phase": Phase.AFTER}, "reads a value of a later phase"),
        ({"stage": -1}, "is in stage -1"),
    ],
)
def test_wrong_tags_are_caught_between_passes(monkeypatch, tags, message):
    monkeypatch.setenv("AUTOPAR_CHECK_IR", "1")
    with pytest.raises(ValueError, match=message):
        compile_with_a_faulty_pass(monkeypatch, **tags)


def test_nothing_is_checked_without_the_switch(monkeypatch):
    monkeypatch.delenv("AUTOPAR_CHECK_IR", raising=False)
    assert compile_with_a_faulty_pass(monkeypatch, stage=-1) == 3
