"""Values, the nodes that compute them, and graphs of nodes."""

from __future__ import annotations

import functools
import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .attribution import Attribution
from .origin import Origin
from .tags import NodeTags
from .types import Region, Shape, TensorType

if TYPE_CHECKING:
    from .builder import Builder
    from .primitive import Primitive


class Source(ABC):
    """Lazy data that this process doesn't hold as one array: not initialized yet, or sharded over ranks."""

    mutable = False
    """Whether a program updates it in place, as it does a parameter's shard."""
    is_on_device = False
    """Whether it lies whole in a device's memory, where it stays when the host reads it."""

    @abstractmethod
    def read(self, region: Region) -> np.ndarray:
        """A new array with that region of the tensor."""


@functools.cache
def _elementwise(name: str) -> Callable[..., Value]:
    # Looked up late, because the primitives are themselves written in terms of Value.
    return getattr(importlib.import_module(".primitives.elementwise", __package__), name)


def _operator(name: str, swapped: bool = False) -> Callable[[Value, Value | float], Value]:
    if swapped:
        return lambda self, other: _elementwise(name)(other, self)
    return lambda self, other: _elementwise(name)(self, other)


class Rows(NamedTuple):
    """The provenance of a value that was read from one shard of a dataset, or computed from such values."""

    shard: int
    shards: int
    order: int = 0
    """The number of the pass, if that decides which rows a shard gets."""
    length: int = 0
    """How many rows were read."""
    axis: int | None = 0
    """The axis along which the rows lie. None once an op has combined or selected them."""


class Value:
    """An immutable tensor: concrete data, a symbolic value of a graph, or both.

    Values compare by identity. Arithmetic on them binds primitives, with no type promotion: the operands have one
    dtype, and a Python number takes it.
    """

    __slots__ = ("builder", "data", "is_global", "name", "rows", "type")

    def __init__(
        self,
        type: TensorType,
        data: np.ndarray | Source | None = None,
        builder: Builder | None = None,
        name: str = "",
        is_global: bool = False,
        rows: Rows | None = None,
    ) -> None:
        self.type = type
        self.data = data
        self.builder = builder
        """The builder that recorded it, while its graph is still being traced."""
        self.name = name
        self.is_global = is_global
        """Whether it comes from a Parameter or an SPMD graph, and so is never one rank's rows of a batch."""
        self.rows = rows

    def as_global(self) -> Value:
        """The same data, marked as global. A value that a graph is recording has no marks, and stays itself."""
        if self.is_global or (self.builder is not None and self.builder.is_open):
            return self
        return Value(self.type, self.data, name=self.name, is_global=True)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> np.dtype:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return self.type.ndim

    def read(self) -> np.ndarray:
        """The whole tensor."""
        if isinstance(self.data, Source):
            return self.data.read(self.type.region)
        if self.data is None:
            raise RuntimeError(
                f"this {self.type} tensor has no data: it was made from a shape alone, or belongs to a graph "
                "that is being built. Return it from the compiled function to see its value."
            )
        return self.data

    def __repr__(self) -> str:
        return f"Value({self.name + ': ' if self.name else ''}{self.type})"

    def __neg__(self) -> Value:
        return _elementwise("negative")(self)

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swapped=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swapped=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swapped=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swapped=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swapped=True)


def constant(data: Any, dtype: np.dtype | None = None) -> Value:
    """A Value that holds `data`, which must not be mutated afterwards."""
    with np.errstate(over="ignore"):
        array = np.asarray(data) if dtype is None else np.asarray(data).astype(dtype, copy=False)
    return Value(TensorType(array.shape, array.dtype), array)


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    primitive: Primitive
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    origin: Origin
    tags: NodeTags

    @property
    def attribution(self) -> Attribution:
        return Attribution(self.origin, self.tags)

    @property
    def input_types(self) -> tuple[TensorType, ...]:
        return tuple(value.type for value in self.inputs)


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A function from `inputs` and `state` to `outputs` and `updates`, its nodes in program order.

    State is what lasts between calls: parameters, optimizer moments, the random counter. `updates[i]` is
    the next value of `state[i]`, or `state[i]` itself if the graph only reads it.
    """

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    state: tuple[Value, ...] = ()
    updates: tuple[Value, ...] = ()

    @functools.cached_property
    def producers(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    @property
    def has_effects(self) -> bool:
        return any(node.primitive.has_effects for node in self.nodes)

    @property
    def has_backward_pass(self) -> bool:
        return any(node.tags.backward for node in self.nodes)

    def __repr__(self) -> str:
        return f"Graph({len(self.nodes)} nodes)"

    def __str__(self) -> str:
        from .printer import format_graph

        return format_graph(self)
