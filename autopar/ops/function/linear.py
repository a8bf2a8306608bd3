"""Matrix products."""

import string

from ...common.tensor import Tensor
from ...engine.ir.primitives.contraction import contract
from ...engine.ir.types import ShapeError, broadcast_shapes
from .._base import lift, op, promote
from .array import reshape

__all__ = ["matmul"]


@op
def matmul(x: Tensor, y: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """NumPy's `matmul`, of operands whose last two axes may first be swapped."""
    if not x.ndim or not y.ndim:
        raise ShapeError(f"shapes {x.shape} and {y.shape} can't be multiplied: one has no dimensions")
    left = "k" if x.ndim == 1 else "ki" if transpose_a else "ik"
    right = "k" if y.ndim == 1 else "jk" if transpose_b else "kj"
    if x.shape[left.index("k") - len(left)] != y.shape[right.index("k") - len(right)]:
        raise ShapeError(f"shapes {x.shape} and {y.shape} can't be multiplied: their inner sizes differ")
    batch = broadcast_shapes(x.shape[:-2], y.shape[:-2])
    letters = string.ascii_uppercase[: len(batch)]

    def without_broadcasts(operand: Tensor, matrix: str) -> tuple[Tensor, str]:
        outer = operand.shape[:-2]
        kept = [axis for axis in range(-len(outer), 0) if outer[axis] == batch[axis]]
        squeezed = reshape(operand, [*(batch[axis] for axis in kept), *operand.shape[-2:]])
        return squeezed, "".join(letters[axis] for axis in kept) + matrix

    result = letters + "i" * (x.ndim > 1) + "j" * (y.ndim > 1)
    (x, left), (y, right) = map(without_broadcasts, promote(x, y), (left, right))
    return lift(contract, f"{left},{right}->{result}", x, y)
