"""The work and memory of the expert primitives on the busiest rank, for every kernel model.

Time assumes routing that a balancing loss keeps nearly even. Memory holds for any routing.
"""

import functools
import math
from typing import NamedTuple

from ...ir.primitives.expert_kernels import BLOCK_ROWS
from ...ir.primitives.experts import IMBALANCE, WEIGHTS, Experts, ExpertsBase
from ...ir.types import TensorType, accumulator
from ...sharding.strategies import Strategy


class _PerBlock(NamedTuple):
    """What a kernel of `expert_kernels` does for a block of tokens, counted from its source."""

    kernels: int
    weight_reads: int
    hidden_passes: int
    """The reads and writes of arrays as wide as the hidden layer, outside the matmuls."""
    row_passes: int
    """Those of arrays as wide as the input."""
    hidden_arrays: int
    """How many of the former are alive at once."""
    row_arrays: int


_FORWARD = _PerBlock(
    kernels=12, weight_reads=3, hidden_passes=5, row_passes=11, hidden_arrays=2, row_arrays=4
)
_BACKWARD = _PerBlock(
    kernels=26, weight_reads=5, hidden_passes=20, row_passes=16, hidden_arrays=6, row_arrays=5
)


_INDEX_BYTES = 5 * 8
"""Those of sorting one choice: five arrays of int64."""


class ExpertWork(NamedTuple):
    matmul_flops: float
    weight_bytes: float
    """The matmuls' reads of weights and writes of their gradients, which overlap with their arithmetic."""
    other_bytes: float
    """The memory traffic of the kernels between the matmuls."""
    kernels: int
    scratch_bytes: int


@functools.lru_cache(maxsize=1 << 14)
def expert_work(
    primitive: ExpertsBase, operands: tuple[TensorType, ...], strategy: Strategy, widens: bool = False
) -> ExpertWork:
    """`widens` is for NumPy, which multiplies 16-bit floats as float32 and stores each product before adding it."""
    x, choices, stack = (strategy.inputs[at].local_type(operands[at], 0) for at in (0, 1, WEIGHTS.start))
    (experts, hidden, width), all_experts = stack.shape, operands[WEIGHTS.start].shape[0]
    expert_axes = strategy.inputs[WEIGHTS.start].dims[0].axes
    exchanging = tuple(axis for axis in expert_axes if strategy.inputs[0].dimension(axis) is not None)
    tokens, top_k = math.prod(x.shape[:-1]) * strategy.inputs[0].mesh.extent(exchanging), choices.shape[-1]
    rows = tokens * min(top_k, experts, IMBALANCE * top_k * experts / all_experts)
    blocks = min(math.ceil(rows), experts * math.ceil(rows / experts / BLOCK_ROWS))

    each = _FORWARD if isinstance(primitive, Experts) else _BACKWARD
    itemsize = (accumulator(x.dtype) if widens else x.dtype).itemsize
    gradient_size = sum(result.dtype.itemsize for result in primitive.result_types(*operands)[2:])
    matrix, is_copied = hidden * width, itemsize > x.dtype.itemsize
    cleared = tokens * width * x.dtype.itemsize + experts * matrix * gradient_size
    activations = rows * (each.hidden_passes * hidden + each.row_passes * width) * itemsize
    copies = matrix * (len(WEIGHTS) * is_copied * (x.dtype.itemsize + itemsize) + 2 * widens * gradient_size)
    return ExpertWork(
        2 * primitive.matmuls * rows * matrix,
        blocks * matrix * (each.weight_reads * itemsize + 2 * gradient_size),
        cleared + activations + blocks * copies,
        blocks * each.kernels,
        expert_scratch_bytes(primitive, choices.with_shape((tokens, top_k)), stack, widens),
    )


def expert_scratch_bytes(primitive: ExpertsBase, choices: TensorType, stack: TensorType, widens: bool) -> int:
    """The memory of a rank's kernel, if all the tokens that it sees choose one expert. `stack` is its first weight."""
    each = _FORWARD if isinstance(primitive, Experts) else _BACKWARD
    dtype, (_, hidden, width) = accumulator(stack.dtype) if widens else stack.dtype, stack.shape
    rows = min(math.prod(choices.shape[:-1]), BLOCK_ROWS)
    arrays = rows * (each.hidden_arrays * hidden + each.row_arrays * width)
    matrices = len(WEIGHTS) * (dtype != stack.dtype) + (widens and each is _BACKWARD)
    return (arrays + matrices * hidden * width) * dtype.itemsize + _INDEX_BYTES * choices.size
