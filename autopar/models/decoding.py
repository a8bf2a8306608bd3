"""Autoregressive decoding with a KV cache, and sampling."""

import contextvars
from collections.abc import Iterator, Sequence

import numpy as np

from .. import nn, ops
from ..common.dtype import float32
from ..common.initializer import initializer
from ..common.parameter import Parameter
from ..common.tensor import Tensor

__all__ = ["generate"]

_PREFILL_CHUNK = 32
"""The chunk size of the prefill. A step's time goes on reading the weights, so one step takes many tokens."""


class KVCache:
    """One step's view of the KV cache. Its shape is static, so the graph never changes."""

    def __init__(self, kept: dict[nn.Cell, list[Parameter]], capacity: int, positions: Tensor) -> None:
        self._kept, self.capacity, self.positions = kept, capacity, positions
        slots = ops.arange(capacity)
        self._distances = positions[:, None] - slots
        self._is_slot_of = slots[:, None] == positions

    def visible(self, window: int | None) -> Tensor:
        """Which slots each of this step's tokens sees."""
        is_past = self._distances >= 0
        return is_past if window is None else is_past & (self._distances < window)

    def extended(self, layer: nn.Cell, key: Tensor, value: Tensor) -> list[Parameter]:
        """Store this step's keys and values, `[..., tokens, width]`, and return the layer's whole cache."""
        if layer not in self._kept:
            shape = (*key.shape[:-2], self.capacity, key.shape[-1])
            # Created outside the graph that is being traced, so that they persist from one step to the next.
            self._kept[layer] = [contextvars.Context().run(_zeros, shape, key) for _ in range(2)]
        is_new = self._is_slot_of.any(1)[:, None]
        for kept, new in zip(self._kept[layer], (key, value), strict=True):
            kept.set_data(ops.where(is_new, self._is_slot_of.astype(new.dtype) @ new, kept))
        return self._kept[layer]


def _zeros(shape: tuple[int, ...], like: Tensor) -> Parameter:
    return Parameter(initializer("zeros", shape, like.dtype), "cache", requires_grad=False)


class Decoder(nn.Cell):
    """A decode step: from tokens `[1, count]` and the position of the first, to the logits of the next token."""

    _takes_rows = False

    def __init__(self, model: nn.Cell, capacity: int) -> None:
        super().__init__(auto_prefix=False)
        self.model, self.capacity = model, capacity
        self.kept: dict[nn.Cell, list[Parameter]] = {}

    def construct(self, ids: Tensor, start: Tensor) -> Tensor:
        cache = KVCache(self.kept, self.capacity, start + ops.arange(ids.shape[1]))
        return self.model(ids, cache)[0, -1].astype(float32)

    def read(self, tokens: Sequence[int], start: int) -> np.ndarray:
        while tokens:
            count = _PREFILL_CHUNK if len(tokens) >= _PREFILL_CHUNK else 1
            logits = self(Tensor(np.array([tokens[:count]], np.int32)), Tensor(np.int64(start)))
            tokens, start = tokens[count:], start + count
        return logits.asnumpy()


def _sample(logits: np.ndarray, temperature: float, top_k: int, random: np.random.Generator) -> int:
    if 0 < top_k < len(logits):
        logits = np.where(logits >= np.partition(logits, -top_k)[-top_k], logits, -np.inf)
    return int(np.argmax(logits + temperature * random.gumbel(size=len(logits))))


def generate(
    model: nn.Cell,
    prompt: Sequence[int],
    length: int,
    *,
    temperature: float = 1.0,
    top_k: int = 0,
    seed: int = 0,
    vocabulary: int | None = None,
) -> Iterator[int]:
    """The next `length` tokens that a GPT or a Llama writes after the prompt's, as they are drawn.

    A `temperature` of 0 takes the likeliest, and `top_k` draws among that many. Only ids below `vocabulary` are
    drawn. When the context is full, the model goes on from the latter half of it.
    """
    tokens = list(map(int, prompt))
    if not tokens:
        raise ValueError("the prompt should have at least one token, such as the one that begins a text")
    if not temperature >= 0:
        raise ValueError(f"'temperature' should be 0 or more, but got {temperature}")
    capacity = min(model.context, len(tokens) + length)  # type: ignore[attr-defined]
    capacities = [*getattr(model, "short_contexts", ()), capacity]
    decoder, random = Decoder(model, capacity), np.random.default_rng(seed)
    tokens, known, was_training = tokens[-capacity:], 0, model.training
    model.set_train(False)
    try:
        for _ in range(length):
            if len(tokens) > capacity:
                tokens, known = tokens[capacity // 2 + 1 :], 0
            if (least := min(size for size in capacities if size >= len(tokens))) != decoder.capacity:
                decoder, known = Decoder(model, least), 0
            logits, known = decoder.read(tokens[known:], known), len(tokens)
            tokens.append(_sample(logits[:vocabulary], temperature, top_k, random))
            yield tokens[-1]
    finally:
        model.set_train(was_training)
