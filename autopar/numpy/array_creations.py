"""New tensors."""

from typing import Any

import numpy as np

from .. import ops
from ..common.dtype import float32, int32, int64
from ..common.tensor import Tensor
from ..engine.capture.trees import leaves

__all__ = [
    "arange", "array", "asarray", "asfarray", "copy", "diag", "diag_indices", "diagflat", "diagonal", "empty",
    "empty_like", "eye", "full", "full_like", "identity", "indices", "linspace", "logspace", "meshgrid", "ones",
    "ones_like", "pad", "rand", "randint", "randn", "trace", "tri", "tril", "tril_indices", "triu",
    "triu_indices", "zeros", "zeros_like",
]  # fmt: skip

_PAD_MODES = {
    "constant": "constant",
    "edge": "replicate",
    "wrap": "circular",
    "reflect": "reflect",
    "symmetric": "symmetric",
}


def _dtype(dtype: Any) -> Any:
    return int32 if dtype is int else float32 if dtype is float else dtype


def asarray(a: Any, dtype: Any = None) -> Tensor:
    if isinstance(a, Tensor):
        return a if dtype is None else a.to(_dtype(dtype))
    x = Tensor(a, _dtype(dtype))
    is_python = dtype is None and not isinstance(a, np.ndarray | np.generic) and not leaves(a)
    return x.astype(int32) if is_python and x.dtype is int64 and np.abs(a).max(initial=0) < 2**31 else x


def array(obj: Any, dtype: Any = None, copy: bool = True, ndmin: int = 0) -> Tensor:
    x = asarray(obj, dtype)
    x = x.reshape((1,) * (ndmin - x.ndim) + x.shape) if ndmin > x.ndim else x
    return Tensor.copy(x) if copy else x


def asfarray(a: Any, dtype: Any = float32) -> Tensor:
    return asarray(a, dtype)


def copy(a: Any) -> Tensor:
    return array(a)


def full(shape: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    return ops.full(shape, asarray(fill_value, dtype))


def zeros(shape: Any, dtype: Any = float32) -> Tensor:
    return ops.zeros(shape, _dtype(dtype))


def ones(shape: Any, dtype: Any = float32) -> Tensor:
    return ops.ones(shape, _dtype(dtype))


def full_like(a: Any, fill_value: Any, dtype: Any = None, shape: Any = None) -> Tensor:
    x = asarray(a)
    return x.new_full(x.shape if shape is None else shape, fill_value, dtype=_dtype(dtype))


def zeros_like(a: Any, dtype: Any = None, shape: Any = None) -> Tensor:
    return full_like(a, 0, dtype, shape)


def ones_like(a: Any, dtype: Any = None, shape: Any = None) -> Tensor:
    return full_like(a, 1, dtype, shape)


def empty_like(prototype: Any, dtype: Any = None, shape: Any = None) -> Tensor:
    return zeros_like(prototype, dtype, shape)


empty = zeros


def arange(start: Any, stop: Any = None, step: Any = None, dtype: Any = None) -> Tensor:
    numbers = ops.arange(start, stop, 1 if step is None else step, _dtype(dtype))
    return numbers.astype(int32) if dtype is None and numbers.dtype is int64 else numbers


def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    start, stop = (Tensor(end, np.float64) for end in (start, stop))  # type: ignore[arg-type]
    numbers = ops.linspace(start[..., None], stop[..., None], num + (not endpoint))[..., :num].movedim(
        -1, axis
    )
    numbers = numbers.astype(_dtype(dtype) or float32)
    return (numbers, ((stop - start) / (num - endpoint)).astype(float32)) if retstep else numbers


def logspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    base: float = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Tensor:
    return (base ** linspace(start, stop, num, endpoint, dtype=np.float64, axis=axis)).astype(
        _dtype(dtype) or float32
    )


def _offsets(rows: int, columns: int | None) -> Tensor:
    return ops.arange(rows if columns is None else columns) - ops.arange(rows)[:, None]


def eye(N: int, M: int | None = None, k: int = 0, dtype: Any = float32) -> Tensor:
    return (_offsets(N, M) == k).astype(_dtype(dtype))


def identity(n: int, dtype: Any = float32) -> Tensor:
    return eye(n, dtype=dtype)


def tri(N: int, M: int | None = None, k: int = 0, dtype: Any = float32) -> Tensor:
    return (_offsets(N, M) <= k).astype(_dtype(dtype))


def tril(m: Any, k: int = 0) -> Tensor:
    return ops.tril(asarray(m), k)


def triu(m: Any, k: int = 0) -> Tensor:
    return ops.triu(asarray(m), k)


def tril_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Tensor, ...]:
    return tuple(Tensor(index, int32) for index in np.tril_indices(n, k, m))


def triu_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Tensor, ...]:
    return tuple(Tensor(index, int32) for index in np.triu_indices(n, k, m))


def diag_indices(n: int, ndim: int = 2) -> tuple[Tensor, ...]:
    return (arange(n),) * ndim


def diag(v: Any, k: int = 0) -> Tensor:
    return ops.diag_embed(x, k) if (x := asarray(v)).ndim == 1 else ops.diagonal(x, k)


def diagflat(v: Any, k: int = 0) -> Tensor:
    return ops.diagflat(asarray(v), k)


def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return ops.diagonal(asarray(a), offset, axis1, axis2)


def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Tensor:
    return ops.trace(asarray(a), offset, axis1, axis2, dtype)


def meshgrid(*xi: Any, sparse: bool = False, indexing: str = "xy") -> list[Tensor]:
    grids = ops.meshgrid(*map(asarray, xi), indexing=indexing)
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    lines = (
        asarray(x).reshape([-1 if own == axis else 1 for own in range(len(xi))])
        for x, axis in zip(xi, axes, strict=True)
    )
    return list(lines if sparse else grids)


def indices(dimensions: Any, dtype: Any = int32, sparse: bool = False) -> Any:
    grids = meshgrid(*(arange(size, dtype=dtype) for size in dimensions), sparse=sparse, indexing="ij")
    return grids if sparse else ops.stack(grids)


def pad(arr: Any, pad_width: Any, mode: str = "constant", *, constant_values: float = 0) -> Tensor:
    """`mode` is "constant", "edge", "wrap", "reflect" or "symmetric"."""
    if mode not in _PAD_MODES:
        raise ValueError(f"For 'pad', 'mode' should be one of {list(_PAD_MODES)}, but got {mode!r}")
    sides = np.broadcast_to(pad_width, ((x := asarray(arr)).ndim, 2))[::-1].ravel().tolist()
    return ops.pad(x, sides, _PAD_MODES[mode], constant_values)


def rand(*shape: Any, dtype: Any = float32) -> Tensor:
    return ops.rand(*shape, dtype=dtype)


def randn(*shape: Any, dtype: Any = float32) -> Tensor:
    return ops.randn(*shape, dtype=dtype)


def randint(minval: int, maxval: int | None = None, shape: Any = None, dtype: Any = int32) -> Tensor:
    low, high = (0, minval) if maxval is None else (minval, maxval)
    return ops.randint(low, high, 1 if shape is None else shape, dtype=dtype)
