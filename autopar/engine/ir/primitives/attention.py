"""Scaled dot-product attention and its gradient, after FlashAttention-2 (Dao, 2023).

The forward pass saves only its result and each query's log-sum-exp, from which the backward pass recomputes the
weights. `attention_body.py` has the arithmetic.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..builder import bind
from ..factors import Dimensions, Exchange, FactorRule, LocalShard, Pair, broadcast_factors
from ..graph import Value
from ..primitive import Backward, Cotangents
from ..types import Shape, ShapeError, TensorType, accumulator, broadcast_shapes, is_float
from .attention_body import AttentionBody, Band, Role
from .fused_scores import FusedAttention
from .ring_attention import RingAttention
from .ring_schedule import ring_exchange
from .shape import or_zeros


@dataclass(frozen=True)
class Attention(FusedAttention):
    """`(q[..., i, d], k[..., j, d], v[..., j, e], *terms)` to `out[..., i, e]` and `lse[..., i, 1]`.

    Keys and values may be broadcast along the leading axes, which is how a group of heads shares them. Each term
    is broadcast to the scores, `[..., i, j]`. Those and the log-sum-exp are float32 for 16-bit operands. A query
    that sees no key gets zeros, and a log-sum-exp of -inf.
    """

    scale: float
    band: Band = Band()  # noqa: RUF009 (it is immutable)
    roles: tuple[Role, ...] = ()
    """What each term is."""
    dropout: float = 0.0
    softcap: float = 0.0
    """Unless 0, a scaled product x becomes `softcap * tanh(x / softcap)`, before any term applies."""

    @property
    def attributes(self) -> dict[str, Any]:
        optional: dict[str, Any] = {
            "band": self.band != Band() and tuple(self.band),
            "terms": " ".join(self.roles),
        }
        optional["softcap"] = self.softcap
        return {"scale": self.scale} | {name: value for name, value in optional.items() if value}

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        q, k, v, *terms = operands
        if not (is_float(q.dtype) and q.dtype == k.dtype == v.dtype):
            raise TypeError(
                f"queries, keys and values should be floats of one dtype, but are {q}, {k} and {v}"
            )
        if not 2 <= q.ndim == k.ndim == v.ndim or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
            raise ShapeError(
                f"queries {q.shape} and keys {k.shape} should be equally wide, and values {v.shape} as many as keys"
            )
        scores = score_shape(q, k)
        shapes = [(*k.shape[:-2], 1, 1), (*v.shape[:-2], 1, 1), *(term.shape for term in terms)]
        if broadcast_shapes(scores, *shapes) != scores:
            raise ShapeError(f"shapes {shapes} can't be broadcast to the scores' {scores}")
        return q.resized(q.ndim - 1, v.shape[-1]), TensorType((*scores[:-1], 1), accumulator(q.dtype))

    def decompose(self, *operands: Value) -> Sequence[Value]:
        return self._body(operands).forward()

    def _body(self, operands: Sequence[Value]) -> AttentionBody:
        q, k, v, *terms = operands
        return AttentionBody(
            q,
            k,
            v,
            list(zip(self.roles, terms, strict=True)),
            self.scale,
            self.band,
            self.dropout,
            self.softcap,
        )

    def pull_back(self, backward: Backward) -> Cotangents:
        is_differentiable = (True, True, True, *(role == "bias" for role in self.roles))
        wanted = tuple(index for index, can in enumerate(is_differentiable) if can and backward.wanted[index])
        (d_out,), d_lse = or_zeros(backward.cotangents[:1], backward.outputs[:1]), backward.cotangents[1]
        operands = [*backward.inputs, *backward.outputs, d_out, *([] if d_lse is None else [d_lse])]
        found = dict(zip(wanted, bind(AttentionGrad(self, wanted), operands) if wanted else (), strict=True))
        return list(map(found.get, range(len(backward.inputs))))

    def factors(self, q: TensorType, k: TensorType, v: TensorType, *terms: TensorType) -> FactorRule:
        """Every axis of the scores may be split, but the keys' only along with the queries', as a ring.

        A bias rules that out, since its gradient normalizes whole rows of the scores again.
        """
        scores = score_shape(q, k)
        of_queries: Dimensions = [*range(q.ndim - 1), None]
        of_keys = [[*broadcast_factors(x.shape[:-2], scores[:-2]), None, None] for x in (k, v)]
        of_terms = [[*broadcast_factors(x.shape, scores)[:-1], None][: x.ndim] for x in terms]
        length = q.ndim - 2
        ring = Pair(length, (None, length, length, *[None] * (len(terms) + 2)))
        has_ring = q.shape[-2] == k.shape[-2] and "bias" not in self.roles
        return FactorRule([of_queries, *of_keys, *of_terms], [of_queries] * 2, pairs=[ring] * has_ring)

    def partition_rule(self, shard: LocalShard, *operands: Value) -> Sequence[Value]:
        if shard.peers:
            return RingAttention(self, shard.peers, operands).forward()
        return bind(self.on_shard(shard), operands)

    def exchange(self, ranks: int, *operands: TensorType) -> Exchange:
        return ring_exchange(self.band, ranks, operands, self.infer(*operands[:3]), 0)

    def on_shard(self, shard: LocalShard) -> "Attention":
        return replace(self, band=self.band.shifted(shard.inputs[0][-2].start))

    def visible_share(self, operands: Sequence[TensorType], slices: Sequence[Shape]) -> float:
        return self.band.busiest_share(*score_shape(*operands[:2])[-2:], slices[0][-2], slices[1][-2] > 1)


@dataclass(frozen=True)
class AttentionGrad(FusedAttention):
    """`(*attention's operands, out, lse, d_out, d_lse?)` to the cotangents of the `wanted` operands."""

    attention: Attention
    wanted: tuple[int, ...]

    @property
    def attributes(self) -> dict[str, Any]:
        return self.attention.attributes | {"wanted": self.wanted}

    @property
    def forward_operands(self) -> int:
        return 3 + len(self.attention.roles)

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return tuple(operands[index] for index in self.wanted)

    def decompose(self, *operands: Value) -> Sequence[Value]:
        count = self.forward_operands
        return self.attention._body(operands[:count]).backward(self.wanted, *operands[count:])

    def factors(self, *operands: TensorType) -> FactorRule:
        forward = self.attention.factors(*operands[: self.forward_operands])
        of_queries = [forward.outputs[0]] * (len(operands) - self.forward_operands)
        pairs = [
            Pair(factor, (*keys[:3], *[None] * (len(operands) - 3), *(keys[index] for index in self.wanted)))
            for factor, keys in forward.pairs
        ]
        outputs = [forward.inputs[index] for index in self.wanted]
        return FactorRule([*forward.inputs, *of_queries], outputs, pairs=pairs)

    def partition_rule(self, shard: LocalShard, *operands: Value) -> Sequence[Value]:
        if shard.peers:
            return RingAttention(self.attention, shard.peers, operands).backward(self)
        return bind(replace(self, attention=self.attention.on_shard(shard)), operands)

    def exchange(self, ranks: int, *operands: TensorType) -> Exchange:
        travelling = sum(index > 0 for index in self.wanted)
        return ring_exchange(self.attention.band, ranks, operands, self.infer(*operands), travelling)

    def visible_share(self, operands: Sequence[TensorType], slices: Sequence[Shape]) -> float:
        return self.attention.visible_share(operands, slices)


def score_shape(q: TensorType, k: TensorType) -> Shape:
    return (*q.shape[:-1], k.shape[-2])
