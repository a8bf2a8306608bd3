"""Private helpers of MindSpore's that old scripts import."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import context
from ..common.api import _cell_graph_executor
from ..common.tensor import Tensor


def _reset_op_id() -> None:
    """Number the ops of `_get_shard_strategy` from 0 again."""
    _cell_graph_executor.ops_named = 0


def _need_to_full() -> bool:
    """Whether a rank's inputs are only its part of the batch that the graph sees."""
    return context._tensors_are_global() and not _get_full_batch()


def _to_full_shapes(shapes: Sequence[Sequence[int]], device_num: int) -> list[tuple[int, ...]]:
    """The shapes of the whole batch, from those of one rank's rows."""
    return [(shape[0] * device_num, *shape[1:]) if shape else () for shape in shapes]


def _to_full_tensor(
    elem: Any, global_device_num: int, global_rank: int, scaling_sens: float | None = None
) -> tuple[Tensor, ...]:
    """Each of a rank's inputs at its place in a whole batch of zeros, and then `scaling_sens`, if it is given."""
    if global_rank not in range(global_device_num):
        raise ValueError(f"there is no rank {global_rank} among {global_device_num} devices")
    wholes = []
    for rows in map(np.asarray, elem if isinstance(elem, tuple | list) else [elem]):
        blocks = np.zeros((global_device_num, *rows.shape), rows.dtype)
        blocks[global_rank] = rows
        wholes.append(Tensor(np.concatenate(blocks) if rows.ndim else rows))
    return (*wholes, Tensor(float(scaling_sens))) if scaling_sens else tuple(wholes)


_get_device_num = functools.partial(context.get_auto_parallel_context, "device_num")
_get_enable_parallel_optimizer = functools.partial(
    context.get_auto_parallel_context, "enable_parallel_optimizer"
)
_get_full_batch = functools.partial(context.get_auto_parallel_context, "full_batch")
_get_global_rank = functools.partial(context.get_auto_parallel_context, "global_rank")
_get_gradients_mean = functools.partial(context.get_auto_parallel_context, "gradients_mean")
_get_parallel_mode = functools.partial(context.get_auto_parallel_context, "parallel_mode")
_get_parameter_broadcast = functools.partial(context.get_auto_parallel_context, "parameter_broadcast")
_get_pipeline_stages = functools.partial(context.get_auto_parallel_context, "pipeline_stages")
