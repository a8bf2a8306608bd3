"""A FusedScores in linear memory: a loop over blocks of queries, each of which stores its own scores.

The loop is a custom op. Were it unrolled, Inductor could fuse the blocks, and keep all their scores at once.
"""

import functools
import hashlib
from collections.abc import Callable, Sequence

import torch

from ...ir.primitives.composite import body_graph
from ...ir.primitives.creation import Constant
from ...ir.primitives.fused_scores import Axes, FusedScores
from ...ir.types import TensorType, accumulator
from .dtypes import from_numpy, torch_dtype

MOST_SCORES = 1 << 22
"""The scores of a block, unless that leaves it under `_FEWEST_QUERIES`."""
_FEWEST_QUERIES = 64
"""Each block adds to all the keys' gradients, which would take longer than a smaller block's matmuls."""

Types = tuple[TensorType, ...]

_loops: dict[str, tuple[FusedScores, Types]] = {}


def first_block(fused: FusedScores, types: Types) -> Types:
    """The types of the operands of the first block, which is the largest."""
    return _resized(fused, types, _blocks(fused, types)[0][1]) if fused.score_count(*types) else types


def _blocks(fused: FusedScores, types: Types) -> list[tuple[int, int]]:
    """Each block's first query and its number of them."""
    queries = fused.score_sizes(*(x.shape for x in types))[fused.queries]
    size = max(MOST_SCORES * queries // fused.score_count(*types), _FEWEST_QUERIES)
    size = 1 << size.bit_length() - 1  # which divides most lengths, so that one block is compiled
    return [(start, min(size, queries - start)) for start in range(0, queries, size)]


def _resized(fused: FusedScores, types: Types, queries: int) -> Types:
    return tuple(
        x.resized(axes.index(fused.queries), queries) if fused.queries in axes else x
        for x, axes in zip(types, fused.operand_axes, strict=True)
    )


def register(fused: FusedScores, types: Types) -> str:
    """The name by which `run` finds the loop. It is the same in every process, as Inductor's cache needs."""
    lines = [
        (each.name, each.identity if isinstance(each, Constant) else each.attributes, operands)
        for each, operands in fused.lines
    ]
    described = lines, fused.returned, fused.operand_axes, fused.result_axes, fused.queries, fused.keys, types
    name = hashlib.sha256(repr(described).encode()).hexdigest()[:32]
    _loops[name] = fused, types
    return name


def run(name: str, is_compiled: bool, *operands: torch.Tensor) -> list[torch.Tensor]:
    return _run(name, is_compiled, list(operands))


@torch.library.custom_op("autopar::query_blocks", mutates_args=())
def _run(name: str, is_compiled: bool, operands: list[torch.Tensor]) -> list[torch.Tensor]:
    fused, types = _loops[name]
    device, results = operands[0].device, fused.result_types(*types)
    totals = [torch.zeros(x.shape, dtype=torch_dtype(accumulator(x.dtype)), device=device) for x in results]

    def part(x: torch.Tensor, axes: Axes, block: tuple[int, int]) -> torch.Tensor:
        return x.narrow(axes.index(fused.queries), *block) if fused.queries in axes else x

    operands = [
        x if fused.queries in axes else x.contiguous()
        for x, axes in zip(operands, fused.operand_axes, strict=True)
    ]
    for block in _blocks(fused, types):
        own = [
            part(x, axes, block).contiguous() for x, axes in zip(operands, fused.operand_axes, strict=True)
        ]
        found = _block_function(fused, _resized(fused, types, block[1]), device, is_compiled)(own)
        for total, axes, term in zip(totals, fused.result_axes, found, strict=True):
            part(total, axes, block).add_(term)
    return [total.to(torch_dtype(x.dtype)) for total, x in zip(totals, results, strict=True)]


@_run.register_fake
def _(name: str, is_compiled: bool, operands: list[torch.Tensor]) -> list[torch.Tensor]:
    fused, types = _loops[name]
    return [operands[0].new_empty(x.shape, dtype=torch_dtype(x.dtype)) for x in fused.result_types(*types)]


@functools.cache
def _block_function(
    fused: FusedScores, types: Types, device: torch.device, is_compiled: bool
) -> Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]:
    from .fx_graph import FxGraph  # imported late: its rules use this module
    from .index_errors import IndexChecks

    body = body_graph(fused, types)
    fx = FxGraph(body, device, IndexChecks())
    constants = [from_numpy(constant.value.read()).to(device) for constant in fx.constants]
    if not is_compiled:
        return lambda operands: fx.module.forward(*operands, *constants)
    from .inductor import compile_graph

    function, _ = compile_graph(fx.module, fx.argument_types, device)
    return lambda operands: function([*operands, *constants])
