"""Private helpers of MindSpore's that public training scripts import."""

import functools

from ..context import get_auto_parallel_context

_get_device_num = functools.partial(get_auto_parallel_context, "device_num")
_get_enable_parallel_optimizer = functools.partial(get_auto_parallel_context, "enable_parallel_optimizer")
_get_gradients_mean = functools.partial(get_auto_parallel_context, "gradients_mean")
_get_parallel_mode = functools.partial(get_auto_parallel_context, "parallel_mode")
_get_pipeline_stages = functools.partial(get_auto_parallel_context, "pipeline_stages")


def _is_sharding_propagation() -> bool:
    is_the_mode = get_auto_parallel_context("search_mode") == "sharding_propagation"
    return is_the_mode or get_auto_parallel_context("sharding_propagation")
