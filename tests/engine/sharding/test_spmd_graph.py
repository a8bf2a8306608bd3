import random

from autopar import nn
from autopar.engine.sharding.spmd_graph import Reshard, SpmdGraph
from tests.engine.planner.search.test_search import mlp_step
from tests.engine.random_plans import random_plan


def test_every_copy_is_made_once_and_before_it_is_read():
    graph = mlp_step([6, 5, 4], 7, lambda weights: nn.Momentum(weights, 0.1, 0.9))
    for seed in range(12):
        spmd_graph = SpmdGraph(random_plan(graph, random.Random(seed), shapes=[(2, 2)]))
        made = {*spmd_graph.inputs, *spmd_graph.state}
        for event in spmd_graph.events:
            reads, writes = ([event.source], [event.target]) if isinstance(event, Reshard) else event[1:]
            assert made.issuperset(reads) and made.isdisjoint(writes)
            made.update(writes)
        assert made.issuperset(spmd_graph.outputs + spmd_graph.updates)
