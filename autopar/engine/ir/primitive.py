"""The Primitive base class: shape rule, reference kernel, VJP rule, factor rule and partition rule."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from .builder import bind
from .factors import Exchange, FactorRule, LocalShard
from .graph import Graph, Value
from .types import FLOAT32, TensorType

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
    """The arguments of a node's VJP rule."""

    inputs: Sequence[Value]
    outputs: Sequence[Value]
    cotangents: Cotangents
    wanted: Sequence[bool]
    through: Differentiate
    """The VJP of a traced function, for primitives that have a body."""
    weights: Container[Value]
    """The values whose cotangents are float32, even if they are 16-bit: master weights, their casts and views."""

    def cotangent_dtype(self, operand: Value) -> np.dtype:
        """The dtype in which a rule should add up the terms of the operand's cotangent."""
        return FLOAT32 if operand in self.weights else operand.dtype


@dataclass(frozen=True)
class Primitive:
    """An operation of the graph. Its fields are its attributes, and equal primitives compute the same.

    A primitive with one result defines `infer`, `evaluate`, `gradient` and `factors`, each with one parameter per
    operand. One with several results returns tuples, and defines `pull_back` instead of `gradient`.
    """

    foldable: ClassVar[bool] = True
    """Whether constant folding may evaluate it at compile time."""

    infer: ClassVar[Callable[..., Any]]
    """`(*operand types)`: the result's type. Raises ShapeError for operands that don't fit."""

    evaluate: ClassVar[Callable[..., Any]]
    """`(*arrays)`: the NumPy reference kernel. It changes no operand, but may return a view of one."""

    gradient: ClassVar[Callable[..., Any]] = lambda self, *values: None
    """`(d_out, out, *operands)`: the VJP rule. Returns each operand's cotangent, or the only one, in primitives."""

    factors: ClassVar[Callable[..., FactorRule]]
    """`(*operand types)`: the factor rule, from which the planner derives every sharding strategy."""

    exchange: ClassVar[Callable[..., Exchange] | None] = None
    """`(ranks, *types of the largest shards)`: the partition rule's cost among Peers, if the factors have a Pair."""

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
        """Whether it has side effects. DCE and CSE leave such nodes alone, and they keep their relative order."""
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
        """The VJP: the operands' cotangents. Called only if some result has one."""
        found = self.gradient(*backward.cotangents, *backward.outputs, *backward.inputs)
        if found is None:
            return [None] * len(backward.inputs)
        return [found] if isinstance(found, Value) else found

    def partition_rule(self, shard: LocalShard, *operands: Value) -> Sequence[Value]:
        """Compute one rank's shards of the results from its shards of the operands.

        Only a primitive whose attributes hold a shape, or whose result depends on position, overrides this.
        """
        return bind(self, operands)

    def flops(self, *operands: TensorType) -> int:
        """The number of arithmetic operations on unsharded operands."""
        return max((tensor.size for tensor in (*operands, *self.result_types(*operands))), default=0)


@dataclass(frozen=True)
class Opaque(Primitive):
    """A primitive that can't be sharded: it is replicated on every rank."""

    def factors(self, *operands: TensorType) -> FactorRule:
        return FactorRule(
            inputs=[[None] * operand.ndim for operand in operands],
            outputs=[[None] * result.ndim for result in self.result_types(*operands)],
        )
