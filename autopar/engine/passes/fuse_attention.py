"""The pass that fuses attention written by hand, and warns where it can't.

`match_attention.py` finds the ops. They become Attention and AttentionGrad if `declare_attention.py` can read
them as such, and else FusedScores.
"""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from ..ir.graph import Graph, Node, Value
from ..ir.mesh import Mesh, NamedSharding
from ..ir.primitives.composite import Softmax
from ..ir.primitives.contraction import Contract
from ..ir.primitives.elementwise import Cast, Elementwise
from ..ir.primitives.fused_scores import FEWEST_KEYS, WIDTH, Axes, broadcast_axes
from ..ir.primitives.markers import ShardingConstraint
from ..ir.primitives.shape import Reshape, Transpose
from ..util.formatting import size_text
from .declare_attention import declared
from .match_attention import GraphIndex, NoMatch, Scores
from .static_masks import StaticMasks

_LARGE_BYTES = 64 << 20
"""Stored scores of this size are worth a warning."""

_warned: dict[Any, Any] = {}


def with_attention(graph: Graph) -> Graph:
    """An equal graph with attention fused. The nodes that it replaces are left for `prune`."""
    softmaxes = [node for node in graph.nodes if isinstance(node.primitive, Softmax)]
    if not softmaxes:
        return graph
    index, masks = GraphIndex(graph), StaticMasks(graph.producers)
    replaced: dict[Node, Sequence[Node]] = {}
    for softmax in softmaxes:
        try:
            found = _replacements(Scores(index, softmax), masks)
        except NoMatch as error:
            _warn_if_attention(index, softmax, str(error))
            continue
        if replaced.keys().isdisjoint(found):
            replaced.update(found)
    if not replaced:
        return graph
    return replace(graph, nodes=tuple(new for node in graph.nodes for new in replaced.get(node, [node])))


def _replacements(scores: Scores, masks: StaticMasks) -> dict[Node, Sequence[Node]]:
    """The nodes that take each sink's place. The constraints on the ops within become one on the queries."""
    found = scores.replacements()
    slices, mesh, mesh_axes = _constraints(scores)
    found = declared(scores, masks) or found
    (queries, axes), _ = scores.rows(scores.sources[0])
    if slices and _reads_as(scores, queries, axes):
        first = scores.sinks[0]
        marker = ShardingConstraint(tuple(slices.get(axis, 1) for axis in axes), scores.softmax.tags.call)
        if mesh and all(axis in mesh_axes for axis, count in slices.items() if count > 1):
            marker = replace(
                marker, sharding=NamedSharding(mesh, tuple(mesh_axes.get(axis, ()) for axis in axes))
            )
        constraint = Node(marker, (queries,), (Value(queries.type),), *scores.attribution(first))
        readers = (
            replace(node, inputs=tuple(constraint.outputs[0] if x is queries else x for x in node.inputs))
            for node in found[first]
        )
        found[first] = [constraint, *readers]
    return found


def _reads_as(scores: Scores, value: Value, axes: Axes) -> bool:
    """Whether the value is only ever an operand with these axes, and not the keys too."""
    matmuls = (node for node in (*scores.sources, *scores.sinks) if isinstance(node.primitive, Contract))
    return all(own == axes for node in matmuls for x, own in scores.rows(node) if x is value)


def _constraints(
    scores: Scores,
) -> tuple[dict[int | None, int], Mesh | None, dict[int | None, tuple[int, ...]]]:
    """What the user's constraints on the ops within say of the scores' axes: slice counts, a mesh and its axes."""
    found: dict[int | None, int] = {}
    mesh, mesh_axes = None, dict[int | None, tuple[int, ...]]()
    for node in (*scores.inside, *scores.sinks):
        for position, value in enumerate(node.inputs):
            marker = getattr(scores.index.producers.get(value), "primitive", None)
            if not isinstance(marker, ShardingConstraint):
                continue
            if isinstance(node.primitive, Contract):
                axes = scores.matmul_axes(node)[position]
            else:
                axes = broadcast_axes(value.shape, scores.shape)
            if marker.call != node.tags.call and scores.index.producers[value] not in scores.inside:
                continue
            for axis, count in zip(axes, marker.slices, strict=True):
                if axis in (scores.keys, WIDTH) and count > 1:
                    raise NoMatch("shard() splits the keys or a head's width")
                if axis is not None and found.setdefault(axis, count) != count:
                    raise NoMatch("shard() splits its ops in different ways")
            if named := marker.sharding:
                mesh = mesh or named.mesh
                for axis, own in zip(axes, named.axes, strict=True):
                    if axis is not None and (named.mesh != mesh or mesh_axes.setdefault(axis, own) != own):
                        raise NoMatch("shard() gives its ops different Layouts")
    return found, mesh, mesh_axes


def _warn_if_attention(index: GraphIndex, softmax: Node, reason: str) -> None:
    """Warn of a large softmax between two matmuls. A classifier's is followed by none."""
    (scores,), (weights,) = softmax.inputs, softmax.outputs
    assert isinstance(softmax.primitive, Softmax)
    if scores.type.nbytes < _LARGE_BYTES or scores.shape[softmax.primitive.axes[-1]] < FEWEST_KEYS:
        return

    def reaches_matmul(start: Value, nodes: Callable[[Value], Iterable[Node]], side: str) -> bool:
        pending = [start]
        for value in pending:
            for node in nodes(value):
                if isinstance(node.primitive, Contract) and not node.tags.backward:
                    return True
                if isinstance(node.primitive, Elementwise | Cast | Reshape | Transpose | ShardingConstraint):
                    onward = (x for x in getattr(node, side) if x.type.size == start.type.size)
                    pending += [x for x in onward if x not in pending and not node.tags.backward]
        return False

    if reaches_matmul(scores, lambda x: filter(None, [index.producers.get(x)]), "inputs") and reaches_matmul(
        weights, index.users.__getitem__, "outputs"
    ):
        message = (
            f"this attention stores its scores, {size_text(scores.type.nbytes)} in all, since "
            f"{reason or 'its form is not recognized'}. ops.scaled_dot_product_attention stores none."
        )
        warnings.warn_explicit(
            message, UserWarning, softmax.origin.file, softmax.origin.line, registry=_warned
        )
