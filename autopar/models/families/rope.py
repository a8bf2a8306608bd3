"""A config's `rope_parameters`: the ways to stretch rotary positions over a longer context."""

import math
from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta

from ..rotary import Rotary, rope_frequencies
from .base import NotNegative, Positive


class RopeConfig(msgspec.Struct, forbid_unknown_fields=True):
    rope_theta: Annotated[float, Meta(gt=1, le=1e38)]
    original_max_position_embeddings: Annotated[int, Meta(ge=2, le=2**24)] | None = None
    rope_type: Literal["default", "linear", "dynamic", "llama3", "yarn", "longrope"] = "default"
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0
    factor: Positive | None = None
    attention_factor: Positive | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: NotNegative | None = None
    beta_slow: NotNegative | None = None
    mscale: NotNegative | None = None
    mscale_all_dim: NotNegative | None = None
    truncate: bool = True
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()

    def context(self, declared: int) -> int:
        """The greatest length. Those who add YaRN to a config often leave max_position_embeddings as it was."""
        original = self.original_max_position_embeddings or declared
        return max(declared, int(original * (self.factor or 0))) if self.rope_type == "yarn" else declared

    def rotary(self, head_width: int, declared: int) -> Rotary:
        width = int(head_width * self.partial_rotary_factor)
        usual = np.array(rope_frequencies(self.rope_theta, width))
        original = self.original_max_position_embeddings or declared
        factor = self.factor or declared / original

        def slowed(share: np.ndarray | float) -> tuple[float, ...]:
            """Each frequency, this share of the way to being divided by the factor."""
            return _floats(usual * (1 - share + share / factor))

        match self.rope_type:
            case "linear":
                return Rotary(slowed(1.0))
            case "llama3":  # by how often a pair turns in the original context
                bounds = self.low_freq_factor, self.high_freq_factor
                if bounds[0] > bounds[1]:
                    raise ValueError("low_freq_factor should be at most high_freq_factor")
                return Rotary(slowed(np.interp(original * usual / math.tau, bounds, (1, 0))))
            case "yarn":
                return Rotary(slowed(self._yarn_ramp(width, original)), self._yarn_gain(factor))
            case "longrope":
                if not len(self.short_factor) == len(self.long_factor) == len(usual):
                    raise ValueError(f"short_factor and long_factor should each have {len(usual)} numbers")
                gain = self.attention_factor or math.sqrt(1 + math.log(max(factor, 1), original))
                return Rotary(
                    _floats(usual / self.short_factor), gain, _floats(usual / self.long_factor), original
                )
        return Rotary(_floats(usual))  # dynamic scaling starts only beyond the declared context

    def _yarn_ramp(self, width: int, original: int) -> np.ndarray:
        """YaRN (Peng et al., 2023) keeps the pairs that turn often in the original context, and slows the rest."""
        first, last = (
            width / 2 * math.log(original / (turns * math.tau), self.rope_theta)
            for turns in (self.beta_fast or 32, self.beta_slow or 1)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, width - 1)
        return np.clip((np.arange(width // 2) - first) / (last - first or 1e-3), 0, 1)

    def _yarn_gain(self, factor: float) -> float:
        rise = math.log(max(factor, 1)) / 10
        above, below = (self.mscale, self.mscale_all_dim) if self.mscale and self.mscale_all_dim else (1, 0)
        return self.attention_factor or (1 + above * rise) / (1 + below * rise)


def _floats(numbers: Iterable[float]) -> tuple[float, ...]:
    return tuple(map(float, numbers))
