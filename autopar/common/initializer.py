"""Initial values. They are drawn when first needed, and each rank draws only its own shard."""

import contextvars
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..engine.ir import random
from ..engine.ir.graph import Source
from ..engine.ir.types import Region, Shape, TensorType, region_shape, region_slices
from .dtype import Type, float32
from .seed import initializer_key
from .tensor import Tensor

__all__ = [
    "Constant",
    "Dirac",
    "HeNormal",
    "HeUniform",
    "Identity",
    "Initializer",
    "Normal",
    "One",
    "Orthogonal",
    "TruncatedNormal",
    "Uniform",
    "XavierNormal",
    "XavierUniform",
    "Zero",
    "initializer",
]

_BLOCK = 1 << 15
"""Elements drawn at a time: few enough that the temporaries stay in cache."""


@dataclass(frozen=True)
class _Drawn(Source):
    dtype: np.dtype
    draw: Callable[[Region], Any]

    def read(self, region: Region) -> np.ndarray:
        array = np.empty(region_shape(region), self.dtype)
        # An empty context, so that a graph that is being recorded doesn't see the drawing.
        contextvars.Context().run(self._fill, array, region)
        return array

    def _fill(self, array: np.ndarray, region: Region) -> None:
        if array.size <= _BLOCK:
            array[...] = self.draw(region)
            return
        axis = next(axis for axis, span in enumerate(region) if len(span) > 1)
        middle = len(region[axis]) // 2
        for part in (slice(middle), slice(middle, None)):
            half = (*region[:axis], region[axis][part], *region[axis + 1 :])
            self._fill(array[(slice(None),) * axis + (part,)], half)


@dataclass
class _Filled(Source):
    type: TensorType
    fill: Callable[[np.ndarray], None]
    array: np.ndarray | None = None

    def read(self, region: Region) -> np.ndarray:
        if self.array is None:
            self.array = np.zeros(self.type.shape, self.type.dtype)
            self.fill(self.array)
        return np.array(self.array[region_slices(region)])


class Initializer:
    """To write your own, define `_initialize(array)`, which fills the whole array alike on every rank."""

    def __init__(self, **kwargs: Any) -> None:
        self._kwargs = kwargs

    def _initialize(self, array: np.ndarray) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define _initialize(array)")

    def _source(self, type: TensorType) -> Source:
        return _Filled(type, self._initialize)

    def __call__(self, array: np.ndarray) -> None:
        """Fill an array."""
        self._initialize(array)


class _ByRegion(Initializer):
    """An initializer that can draw any region alone, unless a subclass has its own `_initialize`."""

    def _draws(self, type: TensorType) -> Source:
        raise NotImplementedError

    def _initialize(self, array: np.ndarray) -> None:
        type = TensorType(array.shape, array.dtype)
        array[...] = self._draws(type).read(type.region)

    def _source(self, type: TensorType) -> Source:
        is_overridden = self.__class__._initialize is not _ByRegion._initialize
        return super()._source(type) if is_overridden else self._draws(type)


@dataclass
class Constant(_ByRegion):
    value: float

    def _draws(self, type: TensorType) -> Source:
        value = self.value
        return _Drawn(type.dtype, lambda region: value)


class Zero(Constant):
    def __init__(self) -> None:
        super().__init__(0)


class One(Constant):
    def __init__(self) -> None:
        super().__init__(1)


def _random(type: TensorType, distribution: Any, transform: Callable[[np.ndarray], np.ndarray]) -> Source:
    key = initializer_key()

    def draw(region: Region) -> np.ndarray:
        return transform(distribution(random.bits(key, type.shape, region), type.dtype).read())

    return _Drawn(type.dtype, draw)


@dataclass
class Uniform(_ByRegion):
    """Uniform between `-scale` and `scale`."""

    scale: float = 0.07

    def _draws(self, type: TensorType) -> Source:
        scale = self.scale
        return _random(type, random.uniform, lambda unit: (2 * unit - 1) * scale)


@dataclass
class Normal(_ByRegion):
    sigma: float = 0.01
    mean: float = 0.0

    def _draws(self, type: TensorType) -> Source:
        sigma, mean = self.sigma, self.mean
        return _random(type, random.normal, lambda standard: standard * sigma + mean)


@dataclass
class TruncatedNormal(_ByRegion):
    """Normal, but only between the values `a` and `b`."""

    sigma: float = 0.01
    mean: float = 0.0
    a: float = -2.0
    b: float = 2.0

    def _draws(self, type: TensorType) -> Source:
        from scipy.special import log_ndtr, ndtri_exp  # slow to import

        mean, a, b = self.mean, self.a, self.b
        if a > b:
            raise ValueError(f"For 'TruncatedNormal', 'a' should be at most 'b', but got {a} and {b}")
        if not self.sigma:
            return Constant(min(max(mean, a), b))._draws(type)
        # Only the lower tail's probabilities are exact, so an interval above the mean is mirrored.
        sigma = -self.sigma if a + b > 2 * mean else self.sigma
        low, high = log_ndtr((a - mean) / sigma), log_ndtr((b - mean) / sigma)

        def quantile(unit: np.ndarray) -> np.ndarray:
            unit = np.maximum(unit, 2.0**-54)
            standard = ndtri_exp(np.logaddexp(low + np.log1p(-unit), high + np.log(unit)))
            return np.clip(standard * sigma + mean, a, b)

        return _random(type, lambda bits, _: random.uniform(bits, np.dtype(np.float64)), quantile)


def _fans(shape: Shape) -> dict[str, int]:
    if len(shape) < 2:
        raise ValueError(f"an initializer that scales by fan-in needs 2 or more dimensions, but got {shape}")
    window = math.prod(shape[2:])
    return {"fan_in": max(1, shape[1] * window), "fan_out": max(1, shape[0] * window)}


@dataclass
class XavierNormal(_ByRegion):
    gain: float = 1.0

    def _deviation(self, shape: Shape) -> float:
        return self.gain * math.sqrt(2 / sum(_fans(shape).values()))

    def _draws(self, type: TensorType) -> Source:
        return Normal(self._deviation(type.shape))._draws(type)


class XavierUniform(XavierNormal):
    def _draws(self, type: TensorType) -> Source:
        return Uniform(math.sqrt(3) * self._deviation(type.shape))._draws(type)


@dataclass
class HeNormal(_ByRegion):
    negative_slope: float = 0.0
    mode: str = "fan_in"
    nonlinearity: str = "leaky_relu"

    def _deviation(self, shape: Shape) -> float:
        gains = {
            "leaky_relu": math.sqrt(2 / (1 + self.negative_slope**2)),
            "relu": math.sqrt(2),
            "tanh": 5 / 3,
        }
        convolutions = [f"{kind}{rank}d" for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)]
        gains |= dict.fromkeys(["linear", "sigmoid", *convolutions], 1.0)
        fans = _fans(shape)
        for name, choices in {"mode": list(fans), "nonlinearity": list(gains)}.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"'{name}' should be one of {choices}, but got {getattr(self, name)!r}")
        return gains[self.nonlinearity] / math.sqrt(fans[self.mode])

    def _draws(self, type: TensorType) -> Source:
        return Normal(self._deviation(type.shape))._draws(type)


class HeUniform(HeNormal):
    def _draws(self, type: TensorType) -> Source:
        return Uniform(math.sqrt(3) * self._deviation(type.shape))._draws(type)


@dataclass
class Dirac(_ByRegion):
    """The weight of a convolution that passes each channel of each group on unchanged."""

    groups: int = 1

    def _draws(self, type: TensorType) -> Source:
        if len(type.shape) < 2 or type.shape[0] % self.groups:
            raise ValueError(f"a weight of shape {type.shape} has no {self.groups} groups of output channels")

        def draw(region: Region) -> np.ndarray:
            output, input, *window = np.ix_(*map(np.asarray, region))
            is_one = output % (type.shape[0] // self.groups) == input
            for place, length in zip(window, type.shape[2:], strict=True):
                is_one = is_one & (place == length // 2)
            return is_one

        return _Drawn(type.dtype, draw)


class Identity(Dirac):
    def __init__(self) -> None:
        super().__init__()


@dataclass
class Orthogonal(Initializer):
    """`gain` times orthonormal rows, or columns if those are fewer. Axes after the first count as one."""

    gain: float = 1.0

    def _initialize(self, array: np.ndarray) -> None:
        array[...] = self._source(TensorType(array.shape, array.dtype)).read(tuple(map(range, array.shape)))

    def _source(self, type: TensorType) -> Source:
        if len(type.shape) < 2:
            raise ValueError(f"'Orthogonal' needs 2 or more dimensions, but got shape {type.shape}")
        rows, columns, gain = type.shape[0], math.prod(type.shape[1:]), self.gain
        tall = TensorType((max(rows, columns), min(rows, columns)), np.dtype(np.float64))
        normal = Normal(1.0)._draws(tall)  # now, so that its key doesn't depend on when it is read

        def fill(array: np.ndarray) -> None:
            q, r = np.linalg.qr(normal.read(tall.region))
            q *= gain * np.sign(np.diag(r))  # without the signs, some rotations would be likelier
            array[...] = (q.T if rows < columns else q).reshape(array.shape)

        return _Filled(type, fill)


_BY_NAME: dict[str, Callable[[], Initializer]] = {
    "zero": Zero,
    "zeros": Zero,
    "one": One,
    "ones": One,
    "uniform": Uniform,
    "normal": Normal,
    "truncatednormal": TruncatedNormal,
    "xaviernormal": XavierNormal,
    "xavieruniform": XavierUniform,
    "henormal": HeNormal,
    "heuniform": HeUniform,
    "dirac": Dirac,
    "identity": Identity,
    "orthogonal": Orthogonal,
}


def _named(name: str) -> Initializer:
    if (key := name.lower().replace("_", "")) not in _BY_NAME:
        raise ValueError(f"there is no initializer '{name}': choose from {', '.join(_BY_NAME)}")
    return _BY_NAME[key]()


def for_stack(init: Any, matrix: Shape) -> Any:
    """`init` for a stack of such matrices, which one that scales by fans would take for a convolution's kernel."""
    init = _named(init) if isinstance(init, str) else init
    if isinstance(init, XavierUniform | HeUniform):
        return Uniform(math.sqrt(3) * init._deviation(matrix))
    return Normal(init._deviation(matrix)) if isinstance(init, XavierNormal | HeNormal) else init


def initializer(init: Any, shape: int | Sequence[int] | None = None, dtype: Type = float32) -> Tensor:
    """A tensor from an Initializer, its name (such as "normal" or "he_uniform"), a number or a tensor."""
    wanted = None if shape is None else (shape,) if isinstance(shape, int) else tuple(shape)
    if isinstance(init, Tensor):
        if wanted not in (None, init.shape):
            raise ValueError(f"the initial tensor has shape {init.shape}, but shape {wanted} is needed")
        return init
    if isinstance(init, str):
        init = _named(init)
    elif isinstance(init, numbers.Real):
        init = Constant(init)  # type: ignore[arg-type]
    elif not isinstance(init, Initializer):
        raise TypeError(f"'init' should be an Initializer, a name, a number or a Tensor, but got {init!r}")
    return Tensor(shape=wanted, dtype=dtype, init=init)
