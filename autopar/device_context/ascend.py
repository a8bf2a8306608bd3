"""Ascend's devices, for which there is no back end. Their settings are accepted, and have no effect."""

from .._keys import accepted
from ._modules import add_submodule

_SETTINGS = {
    "op_debug": ("execute_timeout", "debug_option", "aclinit_config"),
    "op_precision": ("precision_mode", "op_precision_mode", "matmul_allow_hf32", "conv_allow_hf32"),
    "op_tuning": ("op_compile", "aoe_tune_mode", "aoe_job_type", "aclnn_cache"),
}


def is_available() -> bool:
    return False


def device_count() -> int:
    return 0


for _module, _names in _SETTINGS.items():
    add_submodule(f"{__name__}.{_module}", **{name: accepted(f"Ascend's {name}") for name in _names})
