"""The two-operand einsum, which expresses every matmul (JAX's `dot_general`)."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..factors import FactorRule
from ..graph import Value
from ..primitive import Backward, Cotangents, Primitive
from ..types import Shape, ShapeError, TensorType, accumulator
from .elementwise import cast


@dataclass(frozen=True)
class Contract(Primitive):
    """`einsum("left,right->result")`. Each letter appears in two or three of the terms, and once in each."""

    left: str
    right: str
    result: str
    dtype: np.dtype | None = None
    """float32, for 16-bit operands whose sums aren't rounded (JAX's `preferred_element_type`). None: the operands'."""

    @property
    def attributes(self) -> dict[str, Any]:
        loops = {"loops": f"{self.left},{self.right}->{self.result}"}
        return loops if self.dtype is None else {**loops, "dtype": self.dtype}

    @property
    def has_sums(self) -> bool:
        return not set(self.left) <= set(self.result)

    def unrounded(self, a: Value, b: Value) -> Value:
        """Bind it with a result in the accumulation dtype."""
        wide = accumulator(a.dtype)
        if self.has_sums and wide != a.dtype:
            return replace(self, dtype=wide)(a, b)
        return self(cast(a, wide), cast(b, wide))

    def sizes(self, a: Shape, b: Shape) -> dict[str, int]:
        if (len(a), len(b)) != (len(self.left), len(self.right)):
            raise ShapeError(
                f"shapes {a} and {b} should have {len(self.left)} and {len(self.right)} dimensions"
            )
        sizes = dict(zip(self.left, a, strict=True))
        for letter, size in zip(self.right, b, strict=True):
            if sizes.setdefault(letter, size) != size:
                raise ShapeError(f"shapes {a} and {b} can't be multiplied: {sizes[letter]} meets {size}")
        return sizes

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        if a.dtype != b.dtype:
            raise TypeError(f"{a} and {b} can't be multiplied: their dtypes differ")
        dtype = a.dtype if self.dtype is None else self.dtype
        if dtype != a.dtype and not (self.has_sums and dtype == accumulator(a.dtype)):
            raise TypeError(f"a product of {a} and {b} can't be summed in {dtype.name}")
        sizes = self.sizes(a.shape, b.shape)
        return TensorType(tuple(sizes[letter] for letter in self.result), dtype)

    def evaluate(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        sizes = self.sizes(a.shape, b.shape)
        batch = [letter for letter in self.result if letter in self.left and letter in self.right]
        rows = [letter for letter in self.result if letter not in self.right]
        columns = [letter for letter in self.result if letter not in self.left]
        summed = [letter for letter in self.left if letter not in self.result]

        def matrices(x: np.ndarray, letters: str, *groups: list[str]) -> np.ndarray:
            ordered = x.transpose([letters.index(letter) for group in groups for letter in group])
            shape = [math.prod(sizes[letter] for letter in group) for group in groups]
            return ordered.reshape(shape).astype(accumulator(x.dtype), copy=False)

        result = matrices(a, self.left, batch, rows, summed) @ matrices(b, self.right, batch, summed, columns)
        order = batch + rows + columns
        rounded = result.astype(a.dtype if self.dtype is None else self.dtype, copy=False)
        unfolded = rounded.reshape([sizes[letter] for letter in order])
        return unfolded.transpose([order.index(letter) for letter in self.result])

    def pull_back(self, backward: Backward) -> Cotangents:
        (a, b), (d_out,) = backward.inputs, backward.cotangents
        assert d_out is not None
        d_out = cast(d_out, a.dtype)  # so that the backward products are as narrow as this one
        transposes = [
            (Contract(self.result, self.right, self.left), d_out, b),
            (Contract(self.left, self.result, self.right), a, d_out),
        ]
        return [
            (matmul.unrounded if operand in backward.weights else matmul)(*pair) if wanted else None
            for (matmul, *pair), operand, wanted in zip(transposes, (a, b), backward.wanted, strict=True)
        ]

    def factors(self, a: TensorType, b: TensorType) -> FactorRule:
        return FactorRule(inputs=[self.left, self.right], outputs=[self.result], linear=[(0,), (1,)])

    def flops(self, *operands: TensorType) -> int:
        return 2 * math.prod(self.sizes(*(operand.shape for operand in operands)).values())


def contract(equation: str, a: Value, b: Value) -> Value:
    """Bind a Contract, as in `contract("ij,jk->ik", a, b)`."""
    left, right, result = equation.replace("->", ",").split(",")
    return Contract(left, right, result)(a, b)
