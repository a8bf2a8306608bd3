"""Rules for attention: one of PyTorch's fused kernels where one takes the node, and else blocks of queries."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.fx import Proxy

from ...ir.builder import bind, trace
from ...ir.graph import Graph, Node, Value, constant
from ...ir.primitive import Opaque
from ...ir.primitives.attention import Attention, AttentionGrad, score_shape
from ...ir.primitives.attention_body import CAUSAL, Band, band_terms, is_visible
from ...ir.primitives.composite import body_graph
from ...ir.primitives.contraction import Contract
from ...ir.primitives.creation import iota
from ...ir.primitives.elementwise import absolute, cast, equal, exp, select
from ...ir.primitives.fused_scores import FusedAttention, FusedScores
from ...ir.primitives.reduction import reduce, sum_to
from ...ir.primitives.shape import broadcast, reshape
from ...ir.types import INT32, Shape, TensorType, accumulator
from . import attention_kernels, query_blocks
from .device import compiles
from .rules import Context, rule


@dataclass(frozen=True)
class _Call(Opaque):
    """A function of tensors, `function(*settings, *operands)`."""

    function: Callable[..., Sequence[torch.Tensor]]
    settings: tuple[Any, ...]
    types: tuple[TensorType, ...]

    foldable = False

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return self.types


@rule.register
def _(call: _Call, context: Context, *operands: Proxy) -> tuple[Proxy, ...]:
    results = operands[0].tracer.create_proxy("call_function", call.function, (*call.settings, *operands), {})
    return tuple(results[index] for index in range(len(call.types)))


class _NoKernel(Exception):
    """None of PyTorch's kernels computes this node in linear memory."""


def attention_body(node: Node, device: torch.device) -> Graph:
    """The decomposition of a FusedAttention."""
    primitive, types = node.primitive, node.input_types
    assert isinstance(primitive, FusedAttention)
    if not isinstance(primitive, FusedScores):
        return _by_kernel(primitive, types, device) or body_graph(primitive, types)
    if query_blocks.first_block(primitive, types) == types:
        return body_graph(primitive, types)
    settings = query_blocks.register(primitive, types), compiles()
    call = _Call(query_blocks.run, settings, primitive.result_types(*types))
    return trace(lambda *operands: bind(call, operands), types)


def most_scores_bytes(graph: Graph, device: torch.device) -> int:
    """The memory for a block of scores, or for a mask, which the planner's kernel model doesn't expect."""

    def stored(primitive: FusedAttention, types: tuple[TensorType, ...]) -> int:
        if isinstance(primitive, FusedScores):
            body = body_graph(primitive, query_blocks.first_block(primitive, types))
            matmuls = [node for node in body.nodes if isinstance(node.primitive, Contract)]
            values = {value for node in matmuls for value in (*node.inputs, *node.outputs)}
            return sum(value.type.nbytes for value in values - {*body.inputs, *body.outputs})
        if by_kernel := _by_kernel(primitive, types, device):
            (call,) = (node for node in by_kernel.nodes if isinstance(node.primitive, _Call))
            return sum(
                mask.type.nbytes for mask in call.inputs[3 if isinstance(primitive, Attention) else 6 :]
            )
        return most_scores_bytes(body_graph(primitive, types), device)

    kinds = {(x.primitive, x.input_types) for x in graph.nodes if isinstance(x.primitive, FusedAttention)}
    return max((stored(*kind) for kind in kinds), default=0)


@functools.lru_cache(maxsize=256)
def _by_kernel(
    primitive: FusedAttention, types: tuple[TensorType, ...], device: torch.device
) -> Graph | None:
    def body(*operands: Value) -> Sequence[Value]:
        if isinstance(primitive, Attention):
            return _KernelOperands(primitive, operands, device).forward()
        assert isinstance(primitive, AttentionGrad)
        count = primitive.forward_operands
        if max(primitive.wanted) > 2 or len(operands) > count + 3:  # a learnt bias, or a cotangent of the lse
            raise _NoKernel
        found = _KernelOperands(primitive.attention, operands[:count], device).backward(*operands[count:])
        return [found[index] for index in primitive.wanted]

    try:
        return trace(body, types)
    except _NoKernel:
        return None


class _KernelOperands:
    """An Attention's operands as the kernels take them: with one axis of heads, and one additive mask at most."""

    def __init__(self, attention: Attention, operands: Sequence[Value], device: torch.device) -> None:
        q, k, v, *terms = self.given = operands
        if (
            attention.dropout
            or attention.softcap
            or not attention.scale > 0
            or not all(x.type.size for x in operands)
        ):
            raise _NoKernel
        self.attention, self.device, self.scores = attention, device, score_shape(q.type, k.type)
        self.leading = q.shape[:-2]
        self.first_head = min(1, max(0, len(self.leading) - 1))
        # Heads may share keys only with their neighbours. Keys that are shared in any other way are copied.
        own = (axis + 1 for axis in range(len(self.leading)) if max(k.shape[axis], v.shape[axis]) > 1)
        shared_from = max(self.first_head, *own, 0)
        self.key_leading = self.leading[:shared_from] + (1,) * (len(self.leading) - shared_from)
        self.rows = [self._merged(q, self.leading), *(self._merged(x, self.key_leading) for x in (k, v))]

        self.has_bias, band = "bias" in attention.roles, attention.band.within(*self.scores[-2:])
        self.is_causal = band == CAUSAL and not self.has_bias
        self.mask = self._mask(
            list(zip(attention.roles, terms, strict=True)), Band() if self.is_causal else band
        )

    def _merged(self, x: Value, leading: Shape) -> Value:
        batch, heads = leading[: self.first_head], leading[self.first_head :]
        return reshape(
            broadcast(x, (*leading, *x.shape[-2:])), (math.prod(batch), math.prod(heads), *x.shape[-2:])
        )

    def _mask(self, terms: Sequence[tuple[str, Value]], band: Band) -> Value | None:
        biases = [term for role, term in terms if role == "bias"]
        visible = is_visible([*terms, *band_terms(band, *self.scores[-2:])])
        if visible is None and not biases:
            return None
        dtype = accumulator(self.given[0].dtype) if self.device.type == "cpu" else self.given[0].dtype
        if dtype.itemsize < 4 and [bias.dtype for bias in biases] not in (
            [],
            [dtype],
        ):  # They would be rounded.
            raise _NoKernel
        mask = functools.reduce(Value.__add__, [cast(bias, dtype) for bias in biases] or [constant(0, dtype)])
        mask = mask if visible is None else select(visible, mask, -math.inf)
        shape = (1,) * (len(self.scores) - mask.ndim) + mask.shape
        leading = shape[:-2]
        if math.prod(leading[self.first_head :]) > 1:
            leading = leading[: self.first_head] + self.leading[self.first_head :]
        mask = self._merged(broadcast(mask, (*shape[:-1], self.scores[-1])), leading)
        if mask.type.size > max([query_blocks.MOST_SCORES, *(x.type.size for x in self.given)]):
            raise _NoKernel
        return mask

    def _call(
        self, function: Callable[..., Any], others: Sequence[Value], *types: TensorType
    ) -> Sequence[Value]:
        mask = [] if self.mask is None else [self.mask]
        name = attention_kernels.choose(
            self.device, [x.type for x in (*self.rows, *mask)], self.is_causal, bool(others)
        )
        if not name:
            raise _NoKernel
        call = _Call(function, (name, self.attention.scale, self.is_causal), types)
        return bind(call, [*self.rows, *others, *mask])

    def forward(self) -> Sequence[Value]:
        q, _, v = self.rows
        types = q.type.resized(3, v.shape[-1]), TensorType(q.shape[:-1], accumulator(q.dtype))
        out, lse = self._call(attention_kernels.forward, [], *types)
        lse = reshape(lse, (*lse.shape, 1))
        if self.mask is not None:  # The kernels differ in what they give a query that sees no key.
            queries, keys = self.scores[-2:]
            first_key = reduce(
                "min", select(equal(self.mask, -math.inf), keys + queries, iota(keys, INT32)), [3]
            )
            sees = first_key <= (reshape(iota(queries, INT32), (queries, 1)) if self.is_causal else keys)
            out, lse = select(sees, out, 0), select(sees, lse, -math.inf)
        return [reshape(x, (*self.scores[:-1], x.shape[-1])) for x in (out, lse)]

    def backward(self, *saved: Value) -> Sequence[Value]:
        out, lse, d_out = (self._merged(x, self.leading) for x in saved)
        if self.mask is not None:
            lse = select(equal(lse, -math.inf), 0, lse)
            d_out = _normalized(d_out, lse, self.mask) if self.has_bias else d_out
        others = [out, reshape(lse, lse.shape[:-1]), d_out]
        found = self._call(attention_kernels.backward, others, *(x.type for x in self.rows))
        leadings = self.leading, self.key_leading, self.key_leading
        return [
            sum_to(reshape(cotangent, (*leading, *x.shape[-2:])), x.shape)
            for cotangent, leading, x in zip(found, leadings, self.given, strict=False)
        ]


def _normalized(d_out: Value, lse: Value, mask: Value) -> Value:
    """`d_out`, divided by the total of the weights that a kernel recomputes.

    That is 1, unless a bias such as -1e9 on a whole row has absorbed the scores, and the log of their total too.
    """
    mask = cast(mask, lse.dtype)
    largest = reduce("max", mask, [3])
    total = reduce("sum", cast(equal(mask, largest), lse.dtype), [3]) * exp(largest - lse)
    is_absorbed = absolute(lse) > float(2 / np.finfo(lse.dtype).eps)
    return cast(cast(d_out, lse.dtype) / select(is_absorbed, total, 1), d_out.dtype)
