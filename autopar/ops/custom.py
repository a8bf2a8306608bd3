"""Users' own ops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..common.dtype import as_numpy, pytype_to_dtype
from ..common.tensor import wrap
from ..engine.capture.state import read
from ..engine.capture.tracing import signature
from ..engine.capture.trees import leaves, map_leaves, with_leaves
from ..engine.ir.builder import bind, is_tracing
from ..engine.ir.factors import FactorRule
from ..engine.ir.primitive import Backward, Cotangents, Opaque
from ..engine.ir.types import ShapeError, TensorType
from .own_gradient import with_own_gradient
from .primitive import Primitive

__all__ = ["PrimitiveWithInfer"]


class PrimitiveWithInfer(Primitive):
    """The base of an op that you write. Each method takes one argument for each of the op's.

    - `infer_shape` and `infer_dtype` give the result's; tuples of them make an op with several results.
    - `kernel` computes it from NumPy arrays. Without one the op can be compiled but not run.
    - `get_bprop()` returns `bprop(*inputs, out, dout)`, which gives the inputs' gradients, written in ops.
    - `factor_rule` names the op's loops as einsum does, such as "ij,jk->ik", with "_" for a dimension that
      it needs whole. The kernel is then given shards. Without one, every rank computes all of it.
    """

    factor_rule: str | None = None
    infer_shape: Callable[..., Any]
    infer_dtype: Callable[..., Any]
    kernel: Callable[..., Any]
    get_bprop: Callable[[], Callable[..., Any]]

    def __init_subclass__(cls) -> None:
        # A `__call__` of the subclass's own is for eager calls: in a graph the op is a node.
        if (own := vars(cls).get("__call__")) is not None:

            def call(self: Primitive, *args: Any) -> Any:
                return Primitive.__call__(self, *args) if is_tracing() else own(self, *args)

            cls.__call__ = call  # type: ignore[method-assign]

    def compute(self, *args: Any) -> Any:
        blanks = map_leaves(lambda leaf: _BLANK, args)
        results = bind(_UserOp(self, signature(blanks), blanks), [read(leaf) for leaf in leaves(args)])
        result = wrap(results[0]) if len(results) == 1 else tuple(map(wrap, results))
        return with_own_gradient(args, result, self.get_bprop()) if hasattr(self, "get_bprop") else result


class _Blank:
    """Where a tensor goes among an op's arguments."""


_BLANK = _Blank()


@dataclass(frozen=True)
class _UserOp(Opaque):
    op: PrimitiveWithInfer = field(repr=False)
    key: Any = field(repr=False)
    arguments: Any = field(repr=False, compare=False)

    foldable = False

    @property
    def name(self) -> str:
        return self.op.name

    def _call(self, method: str, operands: Sequence[Any]) -> Any:
        if not hasattr(self.op, method):
            raise NotImplementedError(f"the op '{self.name}' has no method '{method}': define it")
        return getattr(self.op, method)(*with_leaves(self.arguments, operands, _Blank))

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        shapes = self._call("infer_shape", [list(operand.shape) for operand in operands])
        dtypes = self._call("infer_dtype", [pytype_to_dtype(operand.dtype) for operand in operands])
        pairs = zip(shapes, dtypes, strict=True) if isinstance(dtypes, tuple | list) else [(shapes, dtypes)]
        return tuple(TensorType(tuple(shape), as_numpy(dtype)) for shape, dtype in pairs)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        types = self.infer(*(TensorType(operand.shape, operand.dtype) for operand in operands))
        # Copies, so that a kernel that works in place, or keeps an operand, does no harm.
        computed = self._call("kernel", [operand.copy() for operand in operands])
        arrays = [np.asarray(array) for array in (computed if len(types) > 1 else [computed])]
        if (shapes := [array.shape for array in arrays]) != (promised := [type.shape for type in types]):
            raise ShapeError(
                f"the kernel of '{self.name}' gave shapes {shapes}, but infer_shape says {promised}"
            )
        return tuple(array.astype(type.dtype) for array, type in zip(arrays, types, strict=True))

    def pull_back(self, backward: Backward) -> Cotangents:
        raise NotImplementedError(
            f"the op '{self.name}' has no gradient: define get_bprop, or use stop_gradient"
        )

    def factors(self, *operands: TensorType) -> FactorRule:
        if self.op.factor_rule is None:
            return super().factors(*operands)
        sides = [side.split(",") for side in self.op.factor_rule.replace(" ", "").split("->")]
        ranks = [[type.ndim for type in types] for types in (operands, self.infer(*operands))]
        if [list(map(len, side)) for side in sides] != ranks:
            raise ValueError(
                f"the factor_rule '{self.op.factor_rule}' of '{self.name}' should have a letter or '_' for each "
                f"dimension: the inputs have {ranks[0]}, and the results {ranks[1]}"
            )
        inputs, outputs = (
            [[None if letter == "_" else letter for letter in word] for word in side] for side in sides
        )
        if unknown := {*"".join(sides[1])} - {*"".join(sides[0]), "_"}:
            raise ValueError(
                f"in the factor_rule of '{self.name}', no input has {sorted(unknown)}: write '_' instead"
            )
        return FactorRule(inputs, outputs)
