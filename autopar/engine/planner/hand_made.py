"""The plans that experts make by hand."""

STRATEGIES = (
    "auto",
    "data_parallel",
    "zero1",
    "zero2",
    "zero3",
    "megatron",
    "megatron_data_parallel",
    "megatron_zero1",
    "megatron_zero2",
    "megatron_zero3",
)
ALIASES = {"fully_sharded": "zero3", "tensor_parallel": "megatron"}
STRATEGY_NAMES = (*STRATEGIES, *ALIASES)
"""All that a user may write."""


class StrategyError(ValueError):
    """A hand-made plan that can't apply to this graph, or to so many devices."""
