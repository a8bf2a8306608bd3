"""The recomputation that frameworks offer for each layer of a model: none, selective or full."""

from ...ir.graph import Graph, Node
from ...ir.primitives.fused_scores import FusedAttention
from ...ir.uses import Pass, passes
from ...ir.views import bases
from ...passes.remat import can_rematerialize, layer_of
from ...sharding.layout import Framework, Recompute
from ..cost.micro_batches import SOURCES
from ..search.factor_roles import PRODUCTS


def recomputed_in(graph: Graph, mode: Recompute, framework: Framework | None = None) -> tuple[int, ...]:
    """The indices of the nodes whose results the backward pass recomputes, if it needs them.

    "full" keeps only what enters each layer. "selective" also keeps the results of fused attention and of matmuls
    with a weight, so that norms, activation functions, dropout and stored attention scores are recomputed. torchtitan
    keeps only every other such matmul's. Megatron-LM's recomputes just the scores, as fused attention always does.
    """
    if mode == "none" or (mode, framework) == ("selective", "megatron") or not graph.has_backward_pass:
        return ()
    base_of, kept, layers = bases(graph), set[Node](), dict[Node, tuple[str, ...]]()
    weights = {value for value in graph.state if value.type.size > 1}
    varying, products = set(graph.inputs), dict[tuple[str, ...], int]()
    for node in (node for node, in_pass in passes(graph).items() if in_pass is Pass.FORWARD):
        reads_weight = not weights.isdisjoint(node.inputs)
        if isinstance(node.primitive, SOURCES) or not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
        elif reads_weight:
            weights.update(node.outputs)
            continue
        layer = layers[node] = layer_of(node)
        for value in node.inputs:
            if (producer := graph.producers.get(base_of.get(value, value))) and layers.get(producer) != layer:
                kept.add(producer)
        if mode == "selective" and isinstance(node.primitive, FusedAttention):
            kept.add(node)
        elif mode == "selective" and reads_weight and isinstance(node.primitive, PRODUCTS):
            products[layer] = products.get(layer, 0) + 1
            if framework != "torchtitan" or products[layer] % 2:
                kept.add(node)
    return tuple(
        index
        for index, node in enumerate(graph.nodes)
        if layers.get(node) and node not in kept and can_rematerialize(node)
    )


def has_layers(graph: Graph) -> bool:
    return any(map(layer_of, graph.nodes))
