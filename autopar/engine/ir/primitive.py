"""What every primitive defines, in one place: shape rule, kernel, gradient and factor rule."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from .builder import bind
from .factors import FactorRule, LocalShard
from .graph import Graph, Value
from .types import TensorType

Cotangents = Sequence[Value | None]
"""None stands for zeros."""


class Differentiate(Protocol):
    def __call__(
        self,
        function: Callable[..., Sequence[Value]],
        inputs: Sequence[Value],
        cotangents: Cotangents,
        wanted: Sequence[bool],
    ) -> Cotangents:
        """Apply `function` to `inputs`, and carry its results' cotangents back to the wanted inputs."""


@dataclass(frozen=True)
class Backward:
    """The backward pass, as it arrives at a node."""

    inputs: Sequence[Value]
    outputs: Sequence[Value]
    cotangents: Cotangents
    wanted: Sequence[bool]
    through: Differentiate
    """For primitives that have a body."""


@dataclass(frozen=True)
class Primitive:
    """An operation of the graph. Its fields are its attributes, and equal primitives compute the same.

    A primitive with one result defines `infer`, `evaluate`, `gradient` and `factors`, each with one
    parameter an operand. One with several returns tuples, and defines `pull_back` instead of `gradient`.
    """

    foldable: ClassVar[bool] = True
    """Whether it may be computed at compile time, when its operands are known."""

    infer: ClassVar[Callable[..., Any]]
    """`(*operand types)`: the result's type. Raises ShapeError for operands that don't fit."""

    evaluate: ClassVar[Callable[..., Any]]
    """`(*arrays)`: the NumPy reference kernel. It changes no operand, but may return a view of one."""

    gradient: ClassVar[Callable[..., Any]] = lambda self, *values: None
    """`(d_out, out, *operands)`: the cotangent of each operand, or of the only one, written in primitives."""

    factors: ClassVar[Callable[..., FactorRule]]
    """`(*operand types)`: its loops, from which the planner derives every way to shard it."""

    def __call__(self, *operands: Value) -> Value:
        (result,) = bind(self, operands)
        return result

    @property
    def name(self) -> str:
        return re.sub(r"(?<=.)(?=[A-Z])", "_", type(self).__name__).lower()

    @property
    def attributes(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.repr}

    @property
    def bodies(self) -> dict[str, Graph]:
        """The attributes that are graphs."""
        return {name: body for name, body in self.attributes.items() if isinstance(body, Graph)}

    @property
    def has_effects(self) -> bool:
        """Nodes with effects are never dropped or merged, and keep their order among themselves."""
        return False

    def with_bodies(self, change: Callable[[Graph], Graph]) -> Primitive:
        changed = {name: change(body) for name, body in self.bodies.items()}
        return dataclasses.replace(self, **changed) if changed else self

    def result_types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        types = self.infer(*operands)
        return types if isinstance(types, tuple) else (types,)

    def results(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        # NaN and infinity are ordinary results here, as they are in a generated kernel.
        with np.errstate(all="ignore"):
            arrays = self.evaluate(*operands)
        return tuple(map(np.asarray, arrays if isinstance(arrays, tuple) else (arrays,)))

    def pull_back(self, backward: Backward) -> Cotangents:
        """The operands' cotangents. Called only if some result has one."""
        found = self.gradient(*backward.cotangents, *backward.outputs, *backward.inputs)
        if found is None:
            return [None] * len(backward.inputs)
        return [found] if isinstance(found, Value) else found

    def partition_rule(self, shard: LocalShard, *operands: Value) -> Sequence[Value]:
        """Compute one rank's share from its blocks of the operands.

        Only a primitive whose attributes hold a shape, or whose result depends on position, overrides this.
        """
        return bind(self, operands)

    def flops(self, *operands: TensorType) -> int:
        """Arithmetic operations on the whole operands."""
        return max((tensor.size for tensor in (*operands, *self.result_types(*operands))), default=0)


@dataclass(frozen=True)
class Opaque(Primitive):
    """A primitive that can't be split: every rank computes all of it."""

    def factors(self, *operands: TensorType) -> FactorRule:
        return FactorRule(
            inputs=[[None] * operand.ndim for operand in operands],
            outputs=[[None] * result.ndim for result in self.result_types(*operands)],
        )
