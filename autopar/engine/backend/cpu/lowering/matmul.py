"""Contractions as matmul statements. Their operands may be 16-bit floats, and their sums are at least float32."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ....ir.graph import Value
from ....ir.primitives.contraction import Contract
from ....ir.types import TensorType, accumulator
from .statements import KLoop
from .views import View

if TYPE_CHECKING:
    from .translation import Translator


def contract(translator: Translator, primitive: Contract, a: View, b: View, result: Value) -> View:
    sizes, dtype = primitive.sizes(a.shape, b.shape), accumulator(a.dtype)
    if 0 in sizes.values():
        return View.filled(TensorType(result.shape, dtype), 0)
    summed = [letter for letter in primitive.left if letter not in primitive.result]
    factors = [(a, primitive.left), (b, primitive.right)]
    wanted = "".join(primitive.result[axis] for axis in translator.wanted_order(result))

    if math.prod(sizes.values()) == max(a.size, b.size, result.type.size):
        # No element of the largest tensor is used twice, so there is nothing to gain from tiles.
        tensors = (wanted, primitive.left, primitive.right)
        largest = max(tensors, key=lambda letters: math.prod(sizes[letter] for letter in letters))
        loops = list(dict.fromkeys([*largest, *sizes]))
        wide = [translator.converted(x, dtype).along(letters, loops, sizes) for x, letters in factors]
        terms = translator.apply("multiply", wide[0].type, *wide)
        totals = translator.reduce(
            "sum", terms, tuple(1 if loop in summed else sizes[loop] for loop in loops)
        )
        return totals.along("".join(loops), primitive.result, sizes)

    for side, (x, letters) in enumerate(factors):
        if len(x.along(letters, summed, sizes).flattened().shape) > 1:
            order = [letter for letter in letters if letter not in summed] + summed
            factors[side] = translator.copy(x.along(letters, order, sizes)), "".join(order)

    return matmul(translator, factors, wanted, "".join(summed), primitive.result)


def matmul(
    translator: Translator, factors: Sequence[tuple[View, str]], loops: str, summed: str, result: str
) -> View:
    """Emit a matmul in einsum notation. The result's axes are `result`, and lie in memory in the order `loops`."""
    sizes = {letter: size for x, letters in factors for letter, size in zip(letters, x.shape, strict=True)}
    depth = KLoop.over(*(x.along(letters, summed, sizes) for x, letters in factors))
    a, b = (x.along(letters, loops, sizes) for x, letters in factors)
    sums = translator.apply("matmul", TensorType(a.shape, accumulator(a.dtype)), a, b, depth=depth)
    return sums.along(loops, result, sizes)
