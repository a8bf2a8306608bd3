"""Choosing the back end, without importing PyTorch on a host that has no GPU."""

import ctypes
import functools
import importlib.util
import os

from .. import registry
from ..options import DeviceChoice
from ..util.toml import SettingsError

BACKEND_VARIABLE = "AUTOPAR_BACKEND"

GPU = DeviceChoice("torch", is_gpu=True)
_NAMED = {"cpu": DeviceChoice(), "torch": DeviceChoice("torch"), "gpu": GPU}
_NO_TORCH = "PyTorch isn't installed: pip install 'autopar[gpu]'"


@functools.cache
def why_no_gpu() -> str | None:
    """None if this process can use a GPU."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "this host has no NVIDIA driver"
    return registry.load("torch", "device").why_no_gpu() if importlib.util.find_spec("torch") else _NO_TORCH


def named_device() -> DeviceChoice | None:
    """The device that the environment names for jobs that ask for no GPU, if it names one."""
    if not (name := os.environ.get(BACKEND_VARIABLE)):
        return None
    if name not in _NAMED:
        raise SettingsError(f"{BACKEND_VARIABLE} should be one of {', '.join(_NAMED)}, but is {name!r}")
    if _NAMED[name].is_gpu and (reason := why_no_gpu()):
        raise SettingsError(f"{BACKEND_VARIABLE} is {name}, but {reason}")
    if _NAMED[name].backend == "torch" and not importlib.util.find_spec("torch"):
        raise SettingsError(f"{BACKEND_VARIABLE} is {name}, but {_NO_TORCH}")
    return _NAMED[name]
