"""Plans that are legal, but drawn at random."""

from autopar.engine.planner.search.search import Search
from autopar.engine.sharding.cluster import Cluster
from autopar.engine.sharding.sharding import Mesh, Sharding

SHAPES = [(2,), (3,), (5,), (2, 2), (2, 2), (2, 3), (3, 2), (2, 2, 2)]


def random_layout(shape, mesh, chance):
    sharding = Sharding.replicated(mesh, len(shape))
    block_sizes = [chance.choice([size for size in range(1, 9) if length % size == 0]) for length in shape]
    for axis in range(len(mesh.shape)):
        if shape and chance.random() < 0.8:
            dimension = chance.randrange(len(shape))
            sharding = sharding.split(shape, dimension, axis, block_sizes[dimension])
    return sharding


def random_plan(graph, chance, axis_use=None, shapes=SHAPES):
    """A random plan. `axis_use` picks that numbered use of one mesh axis at every node, so a sweep misses none."""
    mesh = Mesh(chance.choice(shapes))
    inputs, state = (
        [random_layout(value.shape, mesh, chance) if chance.random() < 0.6 else None for value in values]
        for values in (graph.inputs, graph.state)
    )
    search = Search(graph, mesh.size, Cluster(), inputs, state)
    tables, steered = search.tables(mesh), chance.randrange(len(mesh.shape))

    def option(decision):
        axis_uses = decision.space.axis_uses
        assignment = [chance.choice(axis_uses) for _ in mesh.shape]
        if axis_use is not None and decision.node:
            assignment[steered] = axis_uses[axis_use % len(axis_uses)]
        return chance.choice(tables.options(decision, (tuple(assignment),)).strategies)

    return search.costs.plan(mesh, list(map(option, search.costs.decisions)))
