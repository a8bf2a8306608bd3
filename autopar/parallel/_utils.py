"""Private helpers of MindSpore's that old scripts import."""

import functools

from .. import context
from ..common.api import _cell_graph_executor


def _reset_op_id() -> None:
    """Number the ops of `_get_shard_strategy` from 0 again."""
    _cell_graph_executor.ops_named = 0


_get_device_num = functools.partial(context.get_auto_parallel_context, "device_num")
_get_enable_parallel_optimizer = functools.partial(
    context.get_auto_parallel_context, "enable_parallel_optimizer"
)
_get_full_batch = functools.partial(context.get_auto_parallel_context, "full_batch")
_get_global_rank = functools.partial(context.get_auto_parallel_context, "global_rank")
_get_gradients_mean = functools.partial(context.get_auto_parallel_context, "gradients_mean")
_get_parallel_mode = functools.partial(context.get_auto_parallel_context, "parallel_mode")
_get_pipeline_stages = functools.partial(context.get_auto_parallel_context, "pipeline_stages")
