"""The settings of MindSpore's search, which old scripts set. They are kept, and steer nothing here."""

from typing import Any

from .._keys import Key, Settings, inert

__all__ = ["get_algo_parameters", "reset_algo_parameters", "set_algo_parameters"]

_parameters = Settings(
    "set_algo_parameters",
    {
        "tensor_slice_align_size": Key(16, range(1, 1025), works=False),
        **inert(
            algo_approxi_epsilon=0.1,
            elementwise_op_strategy_follow=False,
            enable_algo_approxi=False,
            fully_use_devices=True,
            tensor_slice_align_enable=False,
        ),
    },
)


def set_algo_parameters(**settings: Any) -> None:
    """Keep settings of MindSpore's search, and warn that they have no effect."""
    _parameters.update(settings)


def get_algo_parameters(attr_key: str) -> Any:
    return _parameters[attr_key]


def reset_algo_parameters() -> None:
    _parameters.chosen.clear()
