"""Plans that are legal, but drawn at random."""

from autopar.engine.planner import Cluster, Layout, Mesh, Search

SHAPES = [(2,), (3,), (5,), (2, 2), (2, 2), (2, 3), (3, 2), (2, 2, 2)]


def random_layout(shape, mesh, chance):
    layout = Layout.replicated(mesh, len(shape))
    granules = [chance.choice([size for size in range(1, 9) if length % size == 0]) for length in shape]
    for axis in range(len(mesh.shape)):
        if shape and chance.random() < 0.8:
            dimension = chance.randrange(len(shape))
            layout = layout.split(shape, dimension, axis, granules[dimension])
    return layout


def random_plan(graph, chance, task=None, shapes=SHAPES):
    """`task` gives one axis of every node its task of that number, so that a loop over it misses none."""
    mesh = Mesh(chance.choice(shapes))
    inputs, state = (
        [random_layout(value.shape, mesh, chance) if chance.random() < 0.6 else None for value in values]
        for values in (graph.inputs, graph.state)
    )
    search = Search(graph, mesh.size, Cluster(), inputs, state)
    tables, steered = search.tables(mesh), chance.randrange(len(mesh.shape))

    def option(choice):
        tasks = choice.menu.tasks
        deal = [chance.choice(tasks) for _ in mesh.shape]
        if task is not None and choice.node:
            deal[steered] = tasks[task % len(tasks)]
        return chance.choice(tables.options(choice, (tuple(deal),)).strategies)

    return search.costs.plan(mesh, list(map(option, search.costs.choices)))
