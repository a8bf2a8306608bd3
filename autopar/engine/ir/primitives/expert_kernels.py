"""The kernels of the expert primitives: a loop of matmuls, each on just the tokens that chose one expert.

How many those are depends on the data, so no compiler sees this loop. It is written once, for NumPy and PyTorch.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..builder import evaluate, trace
from ..graph import Graph, Value
from ..types import TensorType, accumulator
from .composite import Composite, Gelu, GeluGrad, Silu, SiluGrad
from .elementwise import cast, less, maximum

Array = Any
"""A NumPy array or a PyTorch tensor."""

BLOCK_ROWS = 8192
"""The most tokens of one matmul. It bounds the kernels' memory, however uneven the routing is."""
_PIECE = 1 << 15


class Activation(NamedTuple):
    function: Callable[[Value], Value]
    slope: Callable[[Value], Value]


ACTIVATIONS = {
    "gelu": Activation(Gelu(False), GeluGrad(False)),
    "gelu_tanh": Activation(Gelu(True), GeluGrad(True)),
    "relu": Activation(lambda x: maximum(x, 0), lambda x: cast(less(0, x), x.dtype)),
    "silu": Activation(Silu(), SiluGrad()),
}


class ArrayLibrary(Protocol):
    """What the kernels need besides indexing and operators, which both libraries spell alike."""

    def to_host(self, indices: Array) -> np.ndarray: ...

    def from_host(self, indices: np.ndarray) -> Array: ...

    def cast(self, x: Array, like: Array) -> Array: ...

    def for_matmul(self, x: Array) -> Array:
        """The array in the dtype in which the library multiplies its kind."""

    def add_product(self, total: Array, a: Array, b: Array) -> None:
        """`total += a @ b`, where the total may be wider than the operands."""

    def activate(self, name: str, x: Array) -> Array: ...

    def times_slope(self, name: str, d_out: Array, x: Array) -> Array: ...


class NumpyLibrary:
    def to_host(self, indices: np.ndarray) -> np.ndarray:
        return indices

    def from_host(self, indices: np.ndarray) -> np.ndarray:
        return indices

    def cast(self, x: np.ndarray, like: np.ndarray) -> np.ndarray:
        return x.astype(like.dtype, copy=False)

    def for_matmul(self, x: np.ndarray) -> np.ndarray:
        return x.astype(accumulator(x.dtype), copy=False)

    def add_product(self, total: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
        total += self.cast(a @ b, total)

    def activate(self, name: str, x: np.ndarray) -> np.ndarray:
        return _elementwise(ACTIVATIONS[name].function, x)

    def times_slope(self, name: str, d_out: np.ndarray, x: np.ndarray) -> np.ndarray:
        slope = _elementwise(ACTIVATIONS[name].slope, x)
        return np.multiply(slope, d_out, out=slope)


def _elementwise(function: Callable[[Value], Value], x: np.ndarray) -> np.ndarray:
    """Apply the function piece by piece, so that its intermediate results stay in the cache."""
    graph, flat, result = _of_a_number(function, x.dtype), x.ravel(), np.empty(x.size, x.dtype)
    for start in range(0, x.size, _PIECE):
        (result[start : start + _PIECE],) = evaluate(graph, [flat[start : start + _PIECE]])
    return result.reshape(x.shape)


@functools.cache
def _of_a_number(function: Callable[[Value], Value], dtype: np.dtype) -> Graph:
    """The graph of an elementwise function. It serves any shape, since NumPy's kernels broadcast."""

    def opened(x: Value) -> Sequence[Value]:
        return function.decompose(x) if isinstance(function, Composite) else [function(x)]

    return trace(opened, [TensorType((), dtype)])


class Block(NamedTuple):
    """Some of the tokens that chose one expert. None is there twice, since a token's choices differ."""

    expert: int
    tokens: Array
    places: Array
    """For each token, which of its choices this is."""


def blocks(library: ArrayLibrary, choices: Array, experts: int) -> Iterator[Block]:
    flat = library.to_host(choices).ravel()
    order = np.argsort(flat, kind="stable")
    starts = np.searchsorted(flat[order], np.arange(experts + 1)).tolist()
    tokens, places = library.from_host(np.stack(np.divmod(order, choices.shape[1])))
    for expert in range(experts):
        for start in range(starts[expert], starts[expert + 1], BLOCK_ROWS):
            own = slice(start, min(start + BLOCK_ROWS, starts[expert + 1]))
            yield Block(expert, tokens[own], places[own])


def forward(
    library: ArrayLibrary, activation: str, block: Block, operands: Sequence[Array], results: Sequence[Array]
) -> None:
    """Add a block's terms to the result of `Experts`. All that has a row for each token is a matrix."""
    (expert, tokens, places), (x, _, shares, *stacks), (y,) = block, operands, results
    gate, up, down = (library.for_matmul(stack[expert]) for stack in stacks)
    rows = library.for_matmul(x[tokens])
    hidden = library.activate(activation, rows @ gate.T)
    hidden *= rows @ up.T
    terms = hidden @ down.T
    terms *= shares[tokens, places][:, None]
    y[tokens] += library.cast(terms, y)


def backward(
    library: ArrayLibrary, activation: str, block: Block, operands: Sequence[Array], results: Sequence[Array]
) -> None:
    """Add a block's terms to the results of `ExpertsGrad`."""
    (expert, tokens, places), (x, _, shares, *stacks, d_y), (d_x, d_shares, *d_stacks) = (
        block,
        operands,
        results,
    )
    gate, up, down = (library.for_matmul(stack[expert]) for stack in stacks)
    rows, d_terms = library.for_matmul(x[tokens]), library.for_matmul(d_y[tokens])
    share = library.cast(shares[tokens, places][:, None], rows)
    gates, ups, d_hidden = rows @ gate.T, rows @ up.T, d_terms @ down
    active = library.activate(activation, gates)
    hidden = active * ups
    # Taken in the hidden layer, a share's gradient needs no third matmul of the forward pass.
    d_shares[tokens, places] = (hidden * d_hidden).sum(1, dtype=d_shares.dtype)
    d_hidden *= share
    d_terms *= share
    ups *= d_hidden
    d_hidden *= active
    d_gates, d_ups = library.times_slope(activation, ups, gates), d_hidden
    d_rows = d_gates @ gate
    library.add_product(d_rows, d_ups, up)
    d_x[tokens] += library.cast(d_rows, d_x)
    for d_stack, (a, b) in zip(d_stacks, [(d_gates, rows), (d_ups, rows), (d_terms, hidden)], strict=False):
        library.add_product(d_stack[expert], a.T, b)
