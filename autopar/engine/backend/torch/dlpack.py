"""PyTorch's side of DLPack, where unsigned tensors have their true dtypes."""

from typing import Any

import numpy as np
import torch

from ...ir.types import BFLOAT16, TensorType
from .backend import TorchBackend
from .dtypes import from_numpy, to_numpy, torch_dtype


def exported(array: torch.Tensor, dtype: np.dtype, backend: TorchBackend) -> torch.Tensor:
    backend.device.synchronize()  # for any index error that has spoilt it
    return array.view(getattr(torch, dtype.name))


def imported(foreign: Any, backend: TorchBackend) -> tuple[torch.Tensor, TensorType]:
    """The array on this rank's device. Only one from another device is copied."""
    array = torch.from_dlpack(foreign).to(backend.device.torch)
    dtype = np.dtype(str(array.dtype).removeprefix("torch."))
    return array.view(torch_dtype(dtype)), TensorType(tuple(array.shape), dtype)


def exported_from_host(bfloat16s: np.ndarray) -> torch.Tensor:
    return from_numpy(bfloat16s)


def imported_to_host(bfloat16s: Any) -> np.ndarray:
    return to_numpy(torch.from_dlpack(bfloat16s), BFLOAT16)
