"""Matrix products."""

import string
from collections.abc import Sequence
from typing import Any

from ...common.tensor import Tensor
from ...engine.ir.primitives.contraction import contract
from ...engine.ir.types import ShapeError, broadcast_shapes
from .._base import axis_of, ints_of, lift, op, promote
from .array import expand_dims, reshape, transpose
from .reduction import sum
from .slicing import diagonal

__all__ = ["batch_dot", "bmm", "dot", "einsum", "matmul", "mm", "outer", "tensor_dot"]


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


@op
def bmm(x: Tensor, y: Tensor) -> Tensor:
    if min(x.ndim, y.ndim) < 3:
        raise ShapeError(f"it takes batches of matrices, but got shapes {x.shape} and {y.shape}")
    return matmul(x, y)


@op
def outer(x: Tensor, y: Tensor) -> Tensor:
    if (x.ndim, y.ndim) != (1, 1):
        raise ShapeError(f"it takes two vectors, but got shapes {x.shape} and {y.shape}")
    return expand_dims(x, 1) * y


def _over_axes(x: Tensor, y: Tensor, x_axes: Any, y_axes: Any, batch: int = 0) -> Tensor:
    """Sums over the paired axes. The result has the shared `batch` axes, then the rest of `x`, then of `y`."""
    left, right = string.ascii_lowercase[: x.ndim], list(string.ascii_uppercase[: y.ndim])
    mine, theirs = (
        [axis_of(axis, z.ndim) for axis in ints_of(axes, "axes")] for z, axes in ((x, x_axes), (y, y_axes))
    )
    if (
        not len(mine) == len(set(mine)) == len(theirs) == len(set(theirs))
        or min([batch, *mine, *theirs]) < batch
    ):
        raise ValueError(
            f"axes {x_axes} and {y_axes} should pair up, once each, and leave out any batch axis"
        )
    right[:batch] = left[:batch]
    for own, other in zip(mine, theirs, strict=True):
        right[other] = left[own]
    result = [letter for axis, letter in enumerate(left) if axis not in mine] + list(
        filter(str.isupper, right)
    )
    return lift(contract, f"{left},{''.join(right)}->{''.join(result)}", *promote(x, y))


@op
def tensor_dot(x: Tensor, y: Tensor, axes: int | Sequence[Any]) -> Tensor:
    """NumPy's `tensordot`."""
    x_axes, y_axes = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    return _over_axes(x, y, x_axes, y_axes)


@op
def dot(x: Tensor, y: Tensor) -> Tensor:
    """NumPy's `dot`."""
    return _over_axes(x, y, -1, -2 if y.ndim > 1 else 0)


@op
def batch_dot(x: Tensor, y: Tensor, axes: int | Sequence[int] | None = None) -> Tensor:
    """For each place along the first axis, the product over one other axis of each: by default as in `dot`."""
    if min(x.ndim, y.ndim) < 2:
        raise ShapeError(
            f"both operands should have at least 2 dimensions, but got shapes {x.shape} and {y.shape}"
        )
    pair = (-1, max(y.ndim - 2, 1)) if axes is None else ints_of(axes, "axes")
    if len(pair) not in (1, 2):
        raise ValueError(f"'axes' should be one axis or two, but got {axes}")
    product = _over_axes(x, y, pair[0], pair[-1], batch=1)
    return expand_dims(product, 1) if product.ndim == 1 else product


def _spelled_out(equation: str, operands: Sequence[Tensor]) -> tuple[list[str], str]:
    """A letter for each axis of each operand and of the result."""
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    terms, spare = (
        inputs.split(","),
        "".join(letter for letter in string.ascii_letters if letter not in equation),
    )
    named = inputs.replace("...", "").replace(",", "")
    if len(terms) != len(operands) or not set(named + result.replace("...", "")) <= set(string.ascii_letters):
        raise ValueError(f"{equation!r} should have a term of letters for each of {len(operands)} operands")
    hidden = [
        operand.ndim - len(term.replace("...", "")) for term, operand in zip(terms, operands, strict=True)
    ]
    for term, count, operand in zip(terms, hidden, operands, strict=True):
        if count < 0 or (count and "..." not in term) or term.count("...") > 1:
            raise ShapeError(f"the term {term!r} doesn't fit shape {operand.shape}")
    widest = max(hidden)
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in named if named.count(letter) == 1))
    terms = [
        term.replace("...", spare[widest - count : widest]) for term, count in zip(terms, hidden, strict=True)
    ]
    result = result.replace("...", spare[:widest])
    if len(set(result)) < len(result) or not set(result) <= set("".join(terms)):
        raise ValueError(f"the result in {equation!r} should have letters of the operands, once each")
    return terms, result


def _only(x: Tensor, term: str, needed: str) -> tuple[Tensor, str]:
    """The operand with each letter once, and summed over the letters that nothing else needs."""
    for letter in dict.fromkeys(term):
        while term.count(letter) > 1:
            x = diagonal(x, 0, term.index(letter), term.index(letter, term.index(letter) + 1))
            term = term.replace(letter, "", 2) + letter
    spent = [axis for axis, letter in enumerate(term) if letter not in needed]
    return sum(x, spent, dtype=x.dtype) if spent else x, "".join(
        letter for letter in term if letter in needed
    )


@op
def einsum(equation: str, *operands: Tensor) -> Tensor:
    """NumPy's `einsum`. Operands are multiplied from left to right."""
    terms, result = _spelled_out(equation, operands)
    tensors = promote(*operands)
    sizes: dict[str, int] = {}
    for term, tensor in zip(terms, tensors, strict=True):
        for letter, size in zip(term, tensor.shape, strict=True):
            (sizes[letter],) = broadcast_shapes((sizes.get(letter, 1),), (size,))
    for place, tensor in enumerate(tensors):  # an axis that is broadcast is as good as absent
        kept = [
            letter for letter, size in zip(terms[place], tensor.shape, strict=True) if size == sizes[letter]
        ]
        terms[place], tensors[place] = "".join(kept), reshape(tensor, [sizes[letter] for letter in kept])
    product, letters = _only(tensors[0], terms[0], "".join(terms[1:]) + result)
    for place in range(1, len(terms)):
        later = "".join(terms[place + 1 :]) + result
        factor, term = _only(tensors[place], terms[place], letters + later)
        joined = "".join(
            letter
            for letter in dict.fromkeys(result + letters + term)
            if letter in later and letter in letters + term
        )
        product, letters = lift(contract, f"{letters},{term}->{joined}", product, factor), joined
    return transpose(product, [letters.index(letter) for letter in result])


mm = matmul
