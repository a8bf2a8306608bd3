"""Printing from a graph."""

from typing import Any

import numpy as np

from ..ir.builder import bind
from ..ir.graph import constant
from ..ir.primitives.host import Callback
from .state import read
from .trees import leaves, map_leaves, with_leaves


class _Verbatim(str):
    """Text that gets no quotes inside a tuple or list."""

    __repr__ = str.__str__


def show(
    *items: Any, sep: str | None = "\n", end: str | None = "\n", file: Any = None, flush: bool = True
) -> None:
    """`print`, each time that the graph runs."""
    tensors = leaves(items)
    frozen = map_leaves(lambda tensor: tensor, items)  # the caller may change its lists afterwards

    def write(*arrays: np.ndarray) -> None:
        texts = (
            tensor._like(constant(array))._printed() for tensor, array in zip(tensors, arrays, strict=True)
        )
        print(*with_leaves(frozen, map(_Verbatim, texts)), sep=sep, end=end, file=file, flush=flush)

    bind(Callback(write), list(map(read, tensors)))
