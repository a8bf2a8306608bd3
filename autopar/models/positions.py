"""Where a model's tokens stand, and so which of them each one attends to."""

import functools

from .. import nn, ops
from ..common.dtype import int32
from ..common.tensor import Tensor
from .decoding import KVCache


class Positions:
    """The positions of one call's tokens: in rows of one text each, in packed rows, or after those of a KV cache."""

    def __init__(self, ids: Tensor, context: int, cache: KVCache | None, segments: Tensor | None) -> None:
        if ids.ndim != 2:
            raise ValueError(f"the token ids should be [batch, length], but their shape is {ids.shape}")
        self.length, self.cache = ids.shape[1], cache
        if self.length > context:
            raise ValueError(f"the model's context is {context} tokens, but it was given {self.length}")
        if not isinstance(cache, KVCache | None):
            raise TypeError("a model takes segment ids by name, as in model(ids, segments=segments)")
        if segments is not None and (cache is not None or segments.shape != ids.shape):
            raise ValueError(
                f"'segments' should have the token ids' shape, {ids.shape}, and come without a cache, "
                f"but its shape is {segments.shape}"
            )
        self.starts = None if segments is None else _starts(segments)
        """For each token of packed rows, where its example starts."""

    def indices(self) -> Tensor:
        """Each token's position in its own text: `[length]`, or `[batch, length]` in packed rows."""
        if self.cache is not None:
            return self.cache.positions
        return ops.arange(self.length) if self.starts is None else ops.arange(self.length) - self.starts

    def in_text_longer_than(self, length: int) -> Tensor | bool:
        """Whether each token's text has more tokens than this. A cached text counts as long as its cache."""
        if self.cache is not None:
            return self.cache.capacity > length
        if self.starts is None or self.length <= length:
            return self.length > length
        beyond = self.starts + length
        start_there = ops.gather_elements(self.starts, 1, ops.minimum(beyond, self.length - 1))
        return (beyond < self.length) & (start_there == self.starts)

    def attend(
        self,
        layer: nn.Cell,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        dropout: float,
        window: int | None = None,
        scale: float | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        """Causal attention for this layer."""
        attention = functools.partial(ops.scaled_dot_product_attention, query, scale=scale, softcap=softcap)
        if self.cache is not None:
            key, value = self.cache.extended(layer, key, value)
            return attention(key, value, self.cache.visible(window))
        # A window that hides nothing would only make equal layers differ.
        if window is not None and window >= self.length:
            window = None
        dropout = dropout if layer.training else 0.0
        return attention(
            key, value, dropout_p=dropout, is_causal=True, window=window, segment_ids=self.starts
        )


def _starts(segments: Tensor) -> Tensor:
    is_first = segments != ops.roll(segments, 1, 1)
    return ops.cummax(ops.where(is_first, ops.arange(segments.shape[1], dtype=int32), 0), 1)[0]
