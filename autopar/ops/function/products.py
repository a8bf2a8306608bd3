"""Products that are spelled in `matmul` and multiplications."""

from ...common.tensor import Tensor
from ...engine.ir.types import ShapeError
from .._base import axis_of, op
from ._operands import require_ndim
from .linear import bmm, einsum, matmul, outer, tensor_dot
from .slicing import roll

__all__ = ["addbmm", "addmm", "addmv", "addr", "baddbmm", "cross", "ger", "inner", "kron", "mv"]

ger = outer


def _blended(input: Tensor, product: Tensor, beta: float, alpha: float) -> Tensor:
    """With `beta` 0 the input isn't read, so its NaNs don't spread."""
    scaled = product if alpha == 1 else product * alpha
    return scaled if beta == 0 else scaled + (input if beta == 1 else input * beta)


@op
def mv(mat: Tensor, vec: Tensor) -> Tensor:
    require_ndim("mat", mat, 2)
    require_ndim("vec", vec, 1)
    return matmul(mat, vec)


@op
def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """`beta * input + alpha * (mat1 @ mat2)`. The other `add...` products have this form too."""
    return _blended(input, matmul(mat1, mat2), beta, alpha)


@op
def addmv(input: Tensor, mat: Tensor, vec: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return _blended(input, mv(mat, vec), beta, alpha)


@op
def addr(x: Tensor, vec1: Tensor, vec2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return _blended(x, outer(vec1, vec2), beta, alpha)


@op
def baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return _blended(input, bmm(batch1, batch2), beta, alpha)


@op
def addbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return _blended(input, einsum("bik,bkj->ij", batch1, batch2), beta, alpha)


@op
def inner(x: Tensor, y: Tensor) -> Tensor:
    return tensor_dot(x, y, (-1, -1)) if x.ndim and y.ndim else x * y


@op
def kron(x: Tensor, y: Tensor) -> Tensor:
    pairs = list(zip(*((1,) * (max(x.ndim, y.ndim) - z.ndim) + z.shape for z in (x, y)), strict=True))
    blocks = x.reshape([size for own, _ in pairs for size in (own, 1)])
    within = y.reshape([size for _, own in pairs for size in (1, own)])
    return (blocks * within).reshape([first * second for first, second in pairs])


@op
def cross(x: Tensor, y: Tensor, dim: int | None = None) -> Tensor:
    """The cross product along `dim`: by default the first axis of size 3."""
    axis = (x.shape.index(3) if 3 in x.shape else 0) if dim is None else axis_of(dim, x.ndim)
    if x.ndim != y.ndim or not x.shape[axis] == y.shape[axis] == 3:
        raise ShapeError(f"shapes {x.shape} and {y.shape} should both have size 3 along axis {axis}")
    return roll(x * roll(y, -1, axis) - roll(x, -1, axis) * y, -1, axis)
