"""NVIDIA's GPUs."""

from collections.abc import Callable
from typing import Any

from .. import context
from ..engine import registry
from ..engine.driver.devices import why_no_gpu
from ._modules import add_submodule


def is_available() -> bool:
    return not why_no_gpu()


def device_count() -> int:
    return registry.load("torch", "device").torch.cuda.device_count() if is_available() else 0


def _setters(*keys: str) -> dict[str, Callable[[Any], None]]:
    """For each key of `gpu_config`, a function that sets it."""

    def setter(key: str) -> Callable[[Any], None]:
        return lambda value: context.set_context(gpu_config=context.get_context("gpu_config") | {key: value})

    return {key: setter(key) for key in keys}


add_submodule(f"{__name__}.op_precision", **_setters("matmul_allow_tf32", "conv_allow_tf32"))
add_submodule(f"{__name__}.op_tuning", **_setters("conv_fprop_algo", "conv_dgrad_algo", "conv_wgrad_algo"))
