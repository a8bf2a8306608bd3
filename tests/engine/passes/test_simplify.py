import numpy as np
import pytest

from autopar.engine.autodiff import through
from autopar.engine.ir.builder import bind, evaluate, trace
from autopar.engine.ir.check import check
from autopar.engine.ir.graph import Graph, constant
from autopar.engine.ir.primitives import elementwise
from autopar.engine.ir.primitives.contraction import contract
from autopar.engine.ir.primitives.host import Callback
from autopar.engine.ir.primitives.markers import ShardingConstraint, StopGradient
from autopar.engine.ir.primitives.reduction import reduce
from autopar.engine.ir.primitives.shape import broadcast, reshape, transpose
from autopar.engine.ir.types import FLOAT64, TensorType
from autopar.engine.passes.simplify import simplify

CUBE = TensorType((3, 3, 3), FLOAT64)


def shown_twice(x):
    show = Callback(lambda array: None)
    bind(show, [x])
    bind(show, [x])
    return x


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x: (elementwise.exp(x), StopGradient()(x) * 1 + 0)[1], []),
        (lambda x: elementwise.exp(x) * elementwise.exp(x), ["exp", "multiply"]),
        (lambda x: x * (constant(2.0) + 3), ["constant", "multiply"]),
        (lambda x: 0 - x, ["constant", "subtract"]),
        (lambda x: reshape(reshape(x, (27,)), (3, 3, 3)), []),
        (lambda x: transpose(transpose(x, (1, 2, 0)), (0, 2, 1)), ["transpose"]),
        (lambda x: contract("ijk,klm->ijlm", transpose(x, (1, 2, 0)), transpose(x, (2, 0, 1))), ["contract"]),
        (lambda x: x + elementwise.exp(broadcast(reduce("sum", x, [0]), x.shape)), ["reduce", "exp", "add"]),
        (lambda x: elementwise.power(x, 3), ["multiply", "multiply"]),
        (lambda x: elementwise.power(x, 0.5), ["sqrt"]),
        (lambda x: ShardingConstraint((3, 1, 1), 1)(x), ["sharding_constraint"]),
        (shown_twice, ["callback", "callback"]),
    ],
)
def test_what_is_left_computes_the_same(function, left):
    graph = trace(lambda x: [function(x)], [CUBE])
    simple = simplify(graph)
    check(simple)
    assert [node.primitive.name for node in simple.nodes] == left
    x = np.random.default_rng(0).normal(size=CUBE.shape)
    np.testing.assert_allclose(evaluate(simple, [x])[0], evaluate(graph, [x])[0])


def test_a_gradient_prints_and_its_nodes_are_marked():
    graph = simplify(
        trace(lambda x, d: through(lambda x: [elementwise.sin(x)], [x], [d], [True]), [CUBE] * 2)
    )
    assert str(graph).splitlines() == [
        "graph(%0: float64[3,3,3], %1: float64[3,3,3])",
        "  %2: float64[3,3,3] = cos(%0)",
        "  %3: float64[3,3,3] = multiply(%1, %2)",
        "  return %3",
    ]
    assert all(node.tags.backward for node in graph.nodes)


def test_the_checker_finds_a_use_before_its_definition():
    graph = trace(lambda x: [elementwise.sin(elementwise.cos(x))], [CUBE])
    with pytest.raises(ValueError, match="before its definition"):
        check(Graph(graph.inputs, graph.nodes[::-1], graph.outputs))
