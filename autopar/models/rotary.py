"""Rotary position embeddings (RoPE: Su et al., "RoFormer", 2021)."""

from dataclasses import dataclass
from typing import NamedTuple

from .. import ops
from ..common.dtype import Type, float32
from ..common.tensor import Tensor
from .positions import Positions


def rope_frequencies(base: float, width: int) -> list[float]:
    """The usual frequencies, in radians per position, for each pair of `width` elements."""
    return [base ** (-index / width) for index in range(0, width, 2)]


class Rotation(NamedTuple):
    """The cosine and sine of each pair's angle at each token."""

    cos: Tensor
    sin: Tensor

    def apply(self, x: Tensor) -> Tensor:
        """Elements i and i + pairs of a head rotate together, as a point in the plane. Any others stay."""
        (cos, sin), pairs = self, self.cos.shape[-1]
        first, second = x[..., :pairs], x[..., pairs : 2 * pairs]
        others = [x[..., 2 * pairs :]] if x.shape[-1] > 2 * pairs else []
        return ops.concat([first * cos - second * sin, second * cos + first * sin, *others], -1)


@dataclass(frozen=True)
class Rotary:
    """A rotary embedding, with any scaling for a longer context worked into its numbers."""

    frequencies: tuple[float, ...]
    gain: float = 1.0
    """A factor on the rotated elements: YaRN's attention temperature."""
    long_frequencies: tuple[float, ...] = ()
    short_context: int | None = None
    """LongRoPE: a text of more tokens than this has the `long_frequencies`, at all its positions."""

    def at(self, positions: Positions, dtype: Type) -> Rotation:
        """The rotation for `[batch, kv_heads, heads of the group, length, head_width]`."""

        def per_token(x: Tensor) -> Tensor:
            return x[:, None] if x.ndim == 1 else x[:, None, None, :, None]

        is_long = self.short_context is not None and positions.in_text_longer_than(self.short_context)
        if isinstance(is_long, Tensor):
            long, short = Tensor(self.long_frequencies, float32), Tensor(self.frequencies, float32)
            frequencies = ops.where(per_token(is_long), long, short)
        else:
            frequencies = Tensor(self.long_frequencies if is_long else self.frequencies, float32)
        angles = per_token(positions.indices().astype(float32)) * frequencies
        waves = ops.cos(angles), ops.sin(angles)
        return Rotation(*((x if self.gain == 1 else x * self.gain).astype(dtype) for x in waves))
