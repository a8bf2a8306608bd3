"""Which pointwise results of an ATen graph reach memory, and which are recomputed wherever they are read.

Inductor stores a result once its expression is long, whatever its size. Under `torch.compile` the min-cut partitioner
has by then chosen what the backward pass keeps. In a whole step, that rule would keep float32 activations of a 16-bit
model, and compute a norm's per-channel factors again for each element. So this pass chooses, by the bytes moved.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from .dtypes import aten

SETTINGS = {
    "realize_opcount_threshold": 100,
    "realize_reads_threshold": 16,
    "realize_acc_reads_threshold": 16,
}
"""Inductor's own reasons to store a result, put out of the way of this pass's."""

_CONVERT = torch.ops.prims.convert_element_type
_INLINED = {_CONVERT, torch.ops.prims.iota, torch.ops.prims.rev, aten.full, aten.clone, aten.index}
_INLINED |= {aten.constant_pad_nd, aten.slice_scatter}
"""What Inductor computes where it is read, besides the ops that are tagged as pointwise."""
_REDUCTIONS = {aten.sum, aten.amax, aten.amin, aten.prod}

_WORK = dict.fromkeys([aten.div, aten.reciprocal, aten.sqrt, aten.exp, aten.log, aten.sigmoid], 8)
_WORK |= dict.fromkeys([aten.expm1, aten.log1p, aten.tanh, aten.erf, aten.pow, aten.sin, aten.cos], 24)
_WORK |= dict.fromkeys([aten.full, aten.clone], 0)
"""Roughly the instructions that an op takes for an element, if not 1."""
_WORK_A_BYTE = 16
"""The instructions that take as long as moving a byte."""
_LEAST_HOISTED = 8
"""The work that is worth a store, if a broadcast would repeat it."""
_MOST_REPEATED = 256
"""Inductor takes time for each path through an expression, and each reused result doubles those."""


class _Expression(NamedTuple):
    """A result as its readers get it."""

    reads: dict[Node, int]
    """The bytes of each stored result that it reads."""
    work: int


def choose_stores(graph: Graph) -> None:
    """Mark the nodes that Inductor is to store. It drops any store whose readers all end up in the same kernel."""
    levels: dict[Node, int] = {}
    """How many kernels must end, one after another, before a node's can begin."""
    for node in graph.nodes:
        inputs = node.all_input_nodes
        levels[node] = max((levels[x] + (not _is_inlined(x)) for x in inputs), default=0)
    found: dict[Node, _Expression] = {}
    for node in graph.nodes:
        found[node] = _Expression({node: _bytes(node)}, 0)
        if not _is_inlined(node):
            continue
        operands = [found[x] for x in node.all_input_nodes]
        size = node.meta["val"].numel()
        reads = {x: min(n, size * _itemsize(x)) for each in operands for x, n in each.reads.items()}
        own = 0 if _is_view(node) else _WORK.get(_op(node), 1)
        expression = _Expression(reads, own + sum(each.work for each in operands))
        if not _only_forwards(node) and _is_worth_storing(node, expression, levels):
            node.meta["inductor_realize_to_strides"] = True
        else:
            found[node] = expression


def _is_worth_storing(node: Node, expression: _Expression, levels: dict[Node, int]) -> bool:
    readers, size = set(_readers(node)), node.meta["val"].numel()
    if not all(_is_inlined(x) or _op(x) in _REDUCTIONS for x in readers):
        return len(readers) > 1  # It is stored in any case. The other readers should know from the start.
    if expression.work >= _LEAST_HOISTED and any(
        x.meta["val"].numel() > size for x in readers if _is_pointwise(x)
    ):
        return True
    if len(readers) > 1 and expression.work > _MOST_REPEATED:
        return True
    # The first kernel computes it either way. A store costs that one a write, and each of the others a read.
    kernels = len({levels[x] for x in readers})
    recomputing = sum(expression.reads.values()) + size * expression.work / _WORK_A_BYTE
    return (kernels - 1) * recomputing > (kernels + 0.5) * _bytes(node)


def _readers(node: Node) -> Iterator[Node]:
    for user in node.users:
        is_view = _is_inlined(user) and _is_view(user)
        # An upcast that a library reads is a copy of its own.
        if is_view or (_is_inlined(user) and _only_forwards(user)):
            yield from (
                x if is_view or _is_inlined(x) or _op(x) in _REDUCTIONS else user for x in _readers(user)
            )
        else:
            yield user


def _only_forwards(node: Node) -> bool:
    """Whether it is a view or an upcast, whose operand is the better one to store."""
    return _is_view(node) or (_op(node) is _CONVERT and _itemsize(node) > _itemsize(node.args[0]))


def _is_inlined(node: Node) -> bool:
    is_tensor = isinstance(node.meta.get("val"), torch.Tensor)
    return is_tensor and (_is_view(node) or _is_pointwise(node) or _op(node) in _INLINED)


def _is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False)


def _is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def _op(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _itemsize(node: Any) -> int:
    value = node.meta.get("val")
    return value.itemsize if isinstance(value, torch.Tensor) else 0


def _bytes(node: Node) -> int:
    return _itemsize(node) and _itemsize(node) * node.meta["val"].numel()
