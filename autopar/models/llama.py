"""A decoder-only transformer in the manner of Llama, with the options that its successors have added."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from .. import nn, ops
from ..common.dtype import Type, float32
from ..common.initializer import Normal
from ..common.tensor import Tensor
from ._parts import dense, embedding, logits, output_gain, require_multiple
from .blocks import Block, BlockConfig, GatedMLP, GroupedQueryAttention, SparseBlock
from .decoding import KVCache
from .naming import Renamable
from .positions import Positions
from .rotary import Rotary, rope_frequencies

__all__ = ["Llama"]

_MATRICES = ("query", "key", "value", "output", "gate", "up", "down")


class Llama(Renamable):
    """Token ids `[batch, length]` to logits of each next token, `[batch, length, vocabulary]`.

    `context` is the greatest length. `kv_heads`, the heads of keys and values, is by default `heads`, and
    `mlp_width` 8/3 of `width`, rounded up to a multiple of 256. `epsilon` is that of the RMS norms.
    `biases` names the matrices that have one, of query, key, value, output, gate, up and down. `rotary_slowing`
    divides the rate at which each pair of a head's elements turns, as models with a stretched context do.

    In `model(ids, segments=segments)`, each run of equal numbers in a row of `segments` is an example of its own: it
    sees no other, and its positions start at 0.

    The other options make it another family's decoder. The first three may be lists, with an entry for each layer.

    - `window`: a token sees only so many, itself included.
    - `rotary`: replaces `rotary_base` and `rotary_slowing`. A layer whose entry is None has no positions.
    - `experts`: the MLP is a mixture of so many, each `expert_width` or else `mlp_width` wide. A token takes `top_k`,
      whose weights add up to 1 if `normalize_top_k`. `balancing_weight` is that of their balancing loss.
    - `qk_norm`, `output_norms`: RMS norms on each head's queries and keys, and on a block's two outputs.
    - `zero_centered_norms`: the norms multiply by `1 + gamma`.
    - `embedding_scale`, `attention_scale`: factors on the embeddings, and on the scores in place of the usual.
    - `attention_softcap`, `logit_softcap`: bounds on the scores and the logits, as `cap * tanh(x / cap)`.
    - `fused`: query, key and value are one matrix, and so are gate and up.
    - `dropout` applies to a block's two outputs, and looking up `padding_token` gives its embedding no gradient.
    """

    def __init__(
        self,
        *,
        vocabulary: int,
        context: int,
        layers: int,
        width: int,
        heads: int,
        kv_heads: int | None = None,
        mlp_width: int | None = None,
        rotary_base: float = 10000.0,
        epsilon: float = 1e-6,
        tie_embeddings: bool = False,
        dtype: Type = float32,
        head_width: int | None = None,
        attention_dropout: float = 0.0,
        activation: str = "silu",
        biases: Collection[str] = (),
        rotary_slowing: Sequence[float] | None = None,
        window: int | Sequence[int | None] | None = None,
        rotary: Rotary | Sequence[Rotary | None] | None = None,
        experts: int | Sequence[int] = 0,
        expert_width: int | None = None,
        top_k: int = 2,
        normalize_top_k: bool = True,
        balancing_weight: float = 0.01,
        qk_norm: bool = False,
        output_norms: bool = False,
        zero_centered_norms: bool = False,
        embedding_scale: float | None = None,
        attention_scale: float | None = None,
        attention_softcap: float | None = None,
        logit_softcap: float | None = None,
        fused: bool = False,
        dropout: float = 0.0,
        padding_token: int | None = None,
    ) -> None:
        super().__init__()
        kv_heads, mlp_width = kv_heads or heads, mlp_width or 256 * math.ceil(8 * width / (3 * 256))
        if head_width is None:
            require_multiple("width", width, "2 * heads", 2 * heads)
            head_width = width // heads
        if head_width % 2:
            raise ValueError(
                f"'head_width' should be even, since rotary positions turn pairs, but got {head_width}"
            )
        require_multiple("heads", heads, "kv_heads", kv_heads)
        if not set(biases) <= set(_MATRICES):
            raise ValueError(f"'biases' should list some of {', '.join(_MATRICES)}, but got {biases!r}")
        if fused and not set(biases) <= {"output", "down"}:
            raise ValueError(f"with 'fused', only output and down can have 'biases', but got {biases!r}")
        if logit_softcap is not None and not 0 < logit_softcap < math.inf:
            raise ValueError(f"'logit_softcap' should be a positive number or None, but got {logit_softcap}")
        if rotary is None:
            usual = rope_frequencies(rotary_base, head_width)
            slowing = rotary_slowing or [1.0] * len(usual)
            rotary = Rotary(tuple(rate / by for rate, by in zip(usual, slowing, strict=True)))
        config = BlockConfig(
            width=width,
            heads=heads,
            kv_heads=kv_heads,
            head_width=head_width,
            mlp_width=mlp_width,
            epsilon=epsilon,
            activation=activation,
            biases=biases,
            fused=fused,
            qk_norm=qk_norm,
            output_norms=output_norms,
            zero_centered_norms=zero_centered_norms,
            attention_scale=attention_scale,
            attention_softcap=attention_softcap,
            attention_dropout=attention_dropout,
            dropout=dropout,
            output_gain=output_gain(layers),
            dtype=dtype,
        )

        def block(window: int | None, rotary: Rotary | None, experts: int) -> Block:
            attention = GroupedQueryAttention(config, window, rotary)
            if not experts:
                return Block(config, attention, GatedMLP(config))
            inner = expert_width or mlp_width
            mixture = nn.MixtureOfExperts(
                width,
                inner,
                experts,
                top_k,
                normalize=normalize_top_k,
                activation=activation,
                weight_init=Normal(1 / math.sqrt(width)),
                down_init=Normal(config.output_gain / math.sqrt(inner)),
                dtype=dtype,
            )
            return SparseBlock(config, attention, mixture)

        windows, counts = _per_layer("window", window, layers), _per_layer("experts", experts, layers)
        rotaries = _per_layer("rotary", rotary, layers)
        if any(size is not None and size < 1 for size in windows):
            raise ValueError(f"'window' should be at least 1 or None, but got {window}")
        if len(set(counts) - {0}) > 1:
            raise ValueError(f"'experts' should be 0 or one other number in each layer, but got {experts}")
        self.context, self.head_width, self.rotary_base = context, head_width, rotary_base
        self.rotaries = list(dict.fromkeys(filter(None, rotaries)))
        self.experts, self.top_k = max(counts, default=0), top_k
        self.balancing_weight = balancing_weight if self.experts else 0.0
        self.embedding_scale, self.logit_softcap = embedding_scale, logit_softcap
        self.padding_token = padding_token
        self.tokens = embedding(vocabulary, width, dtype)
        self.blocks = nn.CellList(list(map(block, windows, rotaries, counts)))
        self.norm = config.norm(width)
        self.head = None if tie_embeddings else dense(width, vocabulary, dtype, 0.2, has_bias=False)

    @property
    def short_contexts(self) -> list[int]:
        """The lengths past which a text's earlier tokens are rotated anew, so that a KV cache is outdated."""
        return [rotary.short_context for rotary in self.rotaries if rotary.short_context]

    def logits_and_load(
        self,
        ids: Tensor,
        cache: KVCache | None = None,
        segments: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The logits, and for `nn.balancing_loss` the load that the tokens of `mask` put on the experts, if any."""
        positions, x, total = Positions(ids, self.context, cache, segments), self.tokens(ids), None
        if self.padding_token is not None:
            x = ops.where(ids[..., None] == self.padding_token, ops.stop_gradient(x), x)
        if self.embedding_scale is not None:
            x = x * self.embedding_scale
        rotations = {rotary: rotary.at(positions, x.dtype) for rotary in self.rotaries}
        for block in self.blocks:
            rotation = rotations.get(block.attention.rotary)  # type: ignore[attr-defined]
            if isinstance(block, SparseBlock):
                x, load = block(x, positions, rotation, mask)
                total = load if total is None else total + load
            else:
                x = block(x, positions, rotation)
        x, cap = logits(self.norm(x), self.head, self.tokens), self.logit_softcap
        return x if cap is None else ops.tanh(x / cap) * cap, total

    def construct(self, ids: Tensor, cache: KVCache | None = None, segments: Tensor | None = None) -> Tensor:
        return self.logits_and_load(ids, cache, segments)[0]


def _per_layer(name: str, value: Any, layers: int) -> Sequence[Any]:
    if not isinstance(value, Sequence):
        return [value] * layers
    if len(value) != layers:
        raise ValueError(f"'{name}' should have an entry for each of {layers} layers, but has {len(value)}")
    return value
