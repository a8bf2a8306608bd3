"""Lookup tables."""

from typing import Any

from ... import ops
from ...common.initializer import initializer
from ...common.parameter import Parameter
from ...common.tensor import Tensor
from ..cell import Cell

__all__ = ["Embedding"]


class Embedding(Cell):
    def __init__(self, vocab_size: int, embedding_size: int, *, embedding_table: Any = "normal") -> None:
        super().__init__()
        self.vocab_size, self.embedding_size = vocab_size, embedding_size
        self.embedding_table = Parameter(initializer(embedding_table, (vocab_size, embedding_size)))
        self.gather = ops.Gather()

    def construct(self, ids: Tensor) -> Tensor:
        return self.gather(self.embedding_table, ids, 0)
