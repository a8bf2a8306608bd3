"""Rearranging and indexing."""

from collections.abc import Sequence
from typing import Any

from .. import ops
from ..common.tensor import Tensor
from ..ops import dstack, hstack
from ..ops._base import Axes

__all__ = [
    "broadcast_to", "cat", "chunk", "clone", "concat", "diag", "dstack", "flatten", "flip", "gather", "hstack",
    "index_add", "index_select", "item", "masked_select", "meshgrid", "narrow", "nonzero", "permute", "ravel",
    "repeat_interleave", "reshape", "roll", "scatter", "scatter_add", "select", "split", "squeeze", "stack",
    "swapaxes", "t", "take", "tile", "transpose", "tril", "triu", "unbind", "unsqueeze",
]  # fmt: skip

Parts = tuple[Tensor, ...]


def clone(input: Tensor) -> Tensor:
    return Tensor.copy(input)


def item(input: Tensor) -> Any:
    return input.item()


def reshape(input: Tensor, shape: Sequence[int]) -> Tensor:
    return ops.reshape(input, shape)


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    return ops.flatten(input, start_dim=start_dim, end_dim=end_dim)


def ravel(input: Tensor) -> Tensor:
    return ops.ravel(input)


def squeeze(input: Tensor, dim: Axes = None) -> Tensor:
    return ops.squeeze(input, dim)


def unsqueeze(input: Tensor, dim: int) -> Tensor:
    return ops.unsqueeze(input, dim)


def permute(input: Tensor, dims: Sequence[int]) -> Tensor:
    return ops.permute(input, dims)


def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    return ops.swapaxes(input, dim0, dim1)


def swapaxes(input: Tensor, axis0: int, axis1: int) -> Tensor:
    return ops.swapaxes(input, axis0, axis1)


def t(input: Tensor) -> Tensor:
    return input.t()


def broadcast_to(input: Tensor, shape: Sequence[int]) -> Tensor:
    return ops.broadcast_to(input, shape)


def tile(input: Tensor, dims: Sequence[int]) -> Tensor:
    return ops.tile(input, dims)


def repeat_interleave(
    input: Tensor, repeats: Any, dim: int | None = None, *, output_size: Any = None
) -> Tensor:
    return ops.repeat_interleave(input, repeats, dim)


def meshgrid(*tensors: Any, indexing: str | None = None) -> Parts:
    lines = tensors[0] if isinstance(tensors[0], tuple | list) else tensors
    return ops.meshgrid(*lines, indexing=indexing or "ij")


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return ops.cat(tensors, dim)


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return ops.stack(tensors, dim)


def split(tensor: Tensor, split_size_or_sections: int | Sequence[int], dim: int = 0) -> Parts:
    return ops.split(tensor, split_size_or_sections, dim)


def chunk(input: Tensor, chunks: int, dim: int = 0) -> Parts:
    return ops.chunk(input, chunks, dim)


def unbind(input: Tensor, dim: int = 0) -> Parts:
    return ops.unbind(input, dim)


def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    return ops.narrow(input, dim, start, length)


def select(input: Tensor, dim: int, index: int) -> Tensor:
    return input.select(dim, index)


def flip(input: Tensor, dims: Axes) -> Tensor:
    return ops.flip(input, dims)


def roll(input: Tensor, shifts: Any, dims: Axes = None) -> Tensor:
    return ops.roll(input, shifts, dims)


def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    return ops.tril(input, diagonal)


def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    return ops.triu(input, diagonal)


def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    return ops.diag_embed(input, diagonal) if input.ndim == 1 else ops.diagonal(input, diagonal).copy()


def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    return ops.gather_elements(input, dim, index)


def take(input: Tensor, index: Tensor) -> Tensor:
    return ops.take(input, index, mode="raise")


def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    return ops.index_select(input, dim, index)


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    return ops.masked_select(input, mask)


def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    return ops.nonzero(input, as_tuple=as_tuple)


def scatter(input: Tensor, dim: int, index: Tensor, src: Any) -> Tensor:
    return ops.scatter(input, dim, index, src)


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return input.scatter_add(dim, index, src)


def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    return input.index_add(dim, index, source, alpha=alpha)


concat = cat
