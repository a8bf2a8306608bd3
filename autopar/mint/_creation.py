"""New tensors. `device` changes nothing, since a compiled call moves what it reads. `empty` holds zeros."""

from typing import Any

from .. import ops
from ..common.dtype import Type, float32, int64
from ..common.in_place import refuse_generator
from ..common.tensor import Tensor
from ..ops import eye
from ..ops._base import Operand

__all__ = [
    "arange", "bernoulli", "empty", "empty_like", "eye", "full", "full_like", "linspace", "multinomial", "normal",
    "ones", "ones_like", "rand", "rand_like", "randint", "randint_like", "randn", "randn_like", "randperm",
    "zeros", "zeros_like",
]  # fmt: skip

Dtype = Type | None


def full(size: Any, fill_value: Operand, *, dtype: Dtype = None) -> Tensor:
    return ops.full(size, fill_value, dtype)


def zeros(size: Any, *, dtype: Dtype = None) -> Tensor:
    return ops.zeros(size, dtype)


def ones(size: Any, *, dtype: Dtype = None) -> Tensor:
    return ops.ones(size, dtype)


def empty(*size: Any, dtype: Dtype = None, device: Any = None, pin_memory: bool = False) -> Tensor:
    return ops.zeros(size[0] if len(size) == 1 else size, dtype)


def full_like(input: Tensor, fill_value: Operand, *, dtype: Dtype = None) -> Tensor:
    return ops.full_like(input, fill_value, dtype)


def zeros_like(input: Tensor, *, dtype: Dtype = None) -> Tensor:
    return ops.zeros_like(input, dtype)


def ones_like(input: Tensor, *, dtype: Dtype = None) -> Tensor:
    return ops.ones_like(input, dtype)


def empty_like(input: Tensor, *, dtype: Dtype = None, device: Any = None, pin_memory: bool = False) -> Tensor:
    return ops.zeros_like(input, dtype)


def arange(
    start: Operand = 0, end: Operand | None = None, step: Operand = 1, *, dtype: Dtype = None
) -> Tensor:
    return ops.arange(start, end, step, dtype)


def linspace(start: float, end: float, steps: int, *, dtype: Dtype = None) -> Tensor:
    exact = dtype if dtype is not None and dtype.dtype.itemsize == 8 and dtype.dtype.kind == "f" else float32
    return ops.linspace(Tensor(start, exact), Tensor(end, exact), steps).astype(dtype or float32)


def rand(*size: Any, generator: None = None, dtype: Dtype = None, device: Any = None) -> Tensor:
    refuse_generator(generator)
    return ops.rand(*size, dtype=dtype)


def randn(*size: Any, generator: None = None, dtype: Dtype = None, device: Any = None) -> Tensor:
    refuse_generator(generator)
    return ops.randn(*size, dtype=dtype)


def rand_like(input: Tensor, *, dtype: Dtype = None, device: Any = None) -> Tensor:
    return ops.rand_like(input, dtype=dtype)


def randn_like(input: Tensor, *, dtype: Dtype = None, device: Any = None) -> Tensor:
    return ops.randn_like(input, dtype=dtype)


def randint(
    low: Any = 0,
    high: Any = None,
    size: Any = None,
    *,
    generator: None = None,
    dtype: Dtype = None,
    device: Any = None,
) -> Tensor:
    """`randint(high, size)` or `randint(low, high, size)`."""
    refuse_generator(generator)
    low, high, size = [0, *(each for each in (low, high, size) if each is not None)][-3:]
    return ops.randint(low, high, size, dtype=dtype)


def randint_like(
    input: Tensor, low: int = 0, high: int | None = None, *, dtype: Dtype = None, device: Any = None
) -> Tensor:
    low, high = (0, low) if high is None else (low, high)
    return ops.randint_like(input, low, high, dtype=dtype)


def randperm(n: int, *, generator: None = None, dtype: Type = int64) -> Tensor:
    refuse_generator(generator)
    return ops.randperm(n, dtype=dtype)


def normal(mean: Operand = 0.0, std: Operand = 1.0, size: Any = None, generator: None = None) -> Tensor:
    refuse_generator(generator)
    return ops.normal(() if size is None else size, mean, std)


def bernoulli(input: Tensor, *, generator: None = None) -> Tensor:
    refuse_generator(generator)
    return ops.bernoulli(input, input)


def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: None = None
) -> Tensor:
    refuse_generator(generator)
    return ops.multinomial(input, num_samples, replacement).long()
