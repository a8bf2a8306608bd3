"""Random ops. One that is given a seed has a stream of its own."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...common.dtype import Type, int32, int64
from ...common.seed import global_stream, lasting_stream
from ...common.tensor import Tensor
from .. import function as F
from .._base import int_of
from .._settings import Configured

__all__ = [
    "Multinomial", "RandomCategorical", "StandardLaplace", "StandardNormal", "UniformInt", "UniformReal",
]  # fmt: skip


@dataclass(eq=False)
class _Seeded(Configured):
    seed: int = 0
    seed2: int = 0

    def check(self) -> None:
        seeds = int_of(self.seed, "seed", least=0), int_of(self.seed2, "seed2", least=0)
        self._stream = lasting_stream(*seeds) if any(seeds) else global_stream


class StandardNormal(_Seeded):
    def compute(self, shape: Sequence[int]) -> Tensor:
        return F.standard_normal(shape, self._stream)


class StandardLaplace(_Seeded):
    def compute(self, shape: Sequence[int]) -> Tensor:
        return F.standard_laplace(shape, self._stream)


class UniformReal(_Seeded):
    def compute(self, shape: Sequence[int]) -> Tensor:
        return F.rand(shape, seed=self._stream)


class UniformInt(_Seeded):
    def compute(self, shape: Sequence[int], minval: Tensor, maxval: Tensor) -> Tensor:
        return F.uniform(shape, minval, maxval, self._stream, int32)


@dataclass(eq=False)
class Multinomial(_Seeded):
    dtype: Type = int32

    def compute(self, x: Tensor, num_samples: int) -> Tensor:
        return F.cast(F.multinomial(x, num_samples, seed=self._stream), self.dtype)


@dataclass(eq=False)
class RandomCategorical(Configured):
    dtype: Type = int64

    def compute(self, logits: Tensor, num_sample: int, seed: int = 0) -> Tensor:
        return F.random_categorical(logits, num_sample, seed, self.dtype)
