"""All the ranks of a plan in one process, taking each collective together."""

import functools

import numpy as np

from autopar.engine.ir.check import check
from autopar.engine.ir.primitives import collective
from autopar.engine.ir.primitives.reduction import COMBINERS
from autopar.engine.ir.types import region_slices
from autopar.engine.ir.views import VIEWS
from autopar.engine.spmd.buckets import partition_in_buckets


def cut(array, sizes):
    return np.split(array, np.cumsum(sizes)[:-1])


def exchange(primitives, operands):
    """The result of each rank of one group, from its primitive and its operand."""
    first = primitives[0]
    for rank, primitive in zip(first.group, primitives, strict=True):
        assert (type(primitive), primitive.rank) == (type(first), rank)
        assert isinstance(first, collective.AllToAll) or primitive.attributes == first.attributes
    if isinstance(first, collective.AllGather):
        return [np.concatenate(operands)] * len(operands)
    if isinstance(first, collective.BroadcastFrom):
        return [operands[first.group.index(first.root)]] * len(operands)
    if isinstance(first, collective.AllToAll):
        assert [own.receive for own in primitives] == list(
            zip(*(own.send for own in primitives), strict=True)
        )
        sent = [cut(operand, own.send) for own, operand in zip(primitives, operands, strict=True)]
        return [np.concatenate(parts) for parts in zip(*sent, strict=True)]
    with np.errstate(all="ignore"):
        total = np.asarray(functools.reduce(COMBINERS[first.combine], operands))
    return cut(total, first.sizes) if isinstance(first, collective.ReduceScatter) else [total] * len(operands)


def run_together(graphs, operands):
    """Each rank's outputs and updates, from its graph and its inputs and state."""

    def run(graph, own):
        check(graph)
        arrays = dict(zip((*graph.inputs, *graph.state), own, strict=True))
        for node in graph.nodes:
            read = [arrays[value] for value in node.inputs]
            if isinstance(node.primitive, collective.Start):
                results = [(yield node.primitive.collective, read[0].copy())]
                if node.primitive.is_donated and read[0].flags.writeable:
                    read[0][...] = 77
            elif isinstance(node.primitive, collective.Wait):
                results = read[:1]
            elif isinstance(node.primitive, collective.Collective):
                results = [(yield node.primitive, *read)]
            else:
                results = node.primitive.results(*read)
                results = results if isinstance(node.primitive, VIEWS) else list(map(np.array, results))
            assert [result.shape for result in results] == [value.shape for value in node.outputs]
            arrays.update(zip(node.outputs, results, strict=True))
        yield None, [arrays[value] for value in (*graph.outputs, *graph.updates)]

    ranks, arriving = list(map(run, graphs, operands)), [None] * len(graphs)
    while True:
        primitives, arrays = zip(
            *(rank.send(item) for rank, item in zip(ranks, arriving, strict=True)), strict=True
        )
        if not any(primitives):
            return arrays
        for group in {primitive.group for primitive in primitives}:
            assert all(primitives[rank].group == group for rank in group)
            results = exchange([primitives[rank] for rank in group], [arrays[rank] for rank in group])
            for rank, result in zip(group, results, strict=True):
                arriving[rank] = result.copy()


def blocks(arrays, shardings, rank):
    return [
        np.asarray(array[region_slices(sharding.region(array.shape, rank))])
        for array, sharding in zip(arrays, shardings, strict=True)
    ]


def assert_computes(plan, operands, expected, spare_bytes=0, transport=None, tolerance=1e-9):
    """Every rank ends with its block of each `expected` output and update. With `spare_bytes`, through buckets."""
    ranks = range(plan.mesh.size)
    assert not any(sharding.partial for sharding in plan.output_shardings + plan.state_shardings)
    graphs = [partition_in_buckets(plan, rank, 0, spare_bytes, transport)[0] for rank in ranks]
    found = run_together(
        graphs, [blocks(operands, plan.input_shardings + plan.state_shardings, rank) for rank in ranks]
    )
    for rank in ranks:
        wanted = blocks(expected, plan.output_shardings + plan.state_shardings, rank)
        for own, right in zip(found[rank], wanted, strict=True):
            np.testing.assert_allclose(
                own, right, tolerance, tolerance, err_msg=str(graphs[rank]), strict=True
            )
