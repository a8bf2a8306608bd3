"""Batches of very small matmuls, unrolled into elementwise products and sums. Packing tiles would cost more."""

from __future__ import annotations

import functools
import itertools
import math
from typing import TYPE_CHECKING

from ....ir.primitives.contraction import Contract
from ....ir.types import accumulator
from .views import View

if TYPE_CHECKING:
    from .translation import Translator

_LONGEST_SIDE = 4


def is_small_batch(primitive: Contract, a: View, b: View) -> bool:
    sizes, (left, right, result) = primitive.sizes(a.shape, b.shape), _letters(primitive)
    sides = [
        math.prod(sizes[letter] for letter in side) for side in (left - right, right - left, left - result)
    ]
    return all(sizes.values()) and bool(left & right & result) and max(sides) <= _LONGEST_SIDE


def unrolled(translator: Translator, primitive: Contract, a: View, b: View) -> View:
    sizes = primitive.sizes(a.shape, b.shape)
    summed = [letter for letter in primitive.left if letter not in primitive.result]

    def factor(x: View, letters: str, term: tuple[int, ...]) -> View:
        for letter, index in zip(summed, term, strict=True):
            x = x.sliced(letters.index(letter), range(index, index + 1))
        return translator.converted(x, accumulator(x.dtype)).along(letters, primitive.result, sizes)

    products = []
    for term in itertools.product(*(range(sizes[letter]) for letter in summed)):
        factors = factor(a, primitive.left, term), factor(b, primitive.right, term)
        products.append(translator.apply("multiply", factors[0].type, *factors))
    return functools.reduce(lambda total, term: translator.apply("add", total.type, total, term), products)


def _letters(primitive: Contract) -> tuple[set[str], set[str], set[str]]:
    return set(primitive.left), set(primitive.right), set(primitive.result)
