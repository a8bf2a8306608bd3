"""The expert primitives as calls on the host, which reads the routing to learn the shapes of their matmuls."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch

from ...distributed.world import join
from ...ir.graph import Node
from ...ir.primitives.experts import ExpertsBase
from ...ir.primitives.token_exchange import TokenExchange
from ...ir.types import INT64
from .device import TorchDevice
from .dtypes import aten
from .in_flight import as_bytes
from .process_groups import process_group
from .profiler import communicating

_ACTIVATIONS = {
    "gelu": (aten.gelu, aten.gelu_backward),
    "gelu_tanh": (
        lambda x: aten.gelu(x, approximate="tanh"),
        lambda d_out, x: aten.gelu_backward(d_out, x, approximate="tanh"),
    ),
    "relu": (aten.relu, lambda d_out, x: aten.threshold_backward(d_out, x, 0)),
    "silu": (aten.silu, aten.silu_backward),
}


class TorchLibrary:
    """The ArrayLibrary of a device's tensors."""

    def __init__(self, device: TorchDevice) -> None:
        self._device = device

    def to_host(self, indices: torch.Tensor) -> np.ndarray:
        return self._device.to_host(indices.long(), INT64)

    def from_host(self, indices: np.ndarray) -> torch.Tensor:
        return self._device.from_host(indices)

    def cast(self, x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        return x.to(like.dtype)

    def for_matmul(self, x: torch.Tensor) -> torch.Tensor:
        return x

    def add_product(self, total: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
        if (
            self._device.is_gpu and total.dtype != a.dtype
        ):  # Only CUDA's sums can be wider than their operands.
            aten.addmm.dtype_out(total, a, b, total.dtype, out=total)
        else:
            total.addmm_(self.cast(a, total), self.cast(b, total))

    def activate(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return _ACTIVATIONS[name][0](x)

    def times_slope(self, name: str, d_out: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return _ACTIVATIONS[name][1](d_out, x)


def experts_call(node: Node, device: TorchDevice) -> Callable[..., Sequence[torch.Tensor]]:
    primitive, library = node.primitive, TorchLibrary(device)
    assert isinstance(primitive, ExpertsBase)

    def call(*operands: torch.Tensor) -> Sequence[torch.Tensor]:
        results = [device.empty(value.type) for value in node.outputs]
        primitive.fill(library, operands, results)
        return results

    return call


def exchange_call(node: Node, device: TorchDevice) -> Callable[..., Sequence[torch.Tensor]]:
    primitive, library = node.primitive, TorchLibrary(device)
    assert isinstance(primitive, TokenExchange)
    group = process_group(primitive.group, device.torch)

    def all_to_all(rows: torch.Tensor, send: Sequence[int], receive: Sequence[int]) -> torch.Tensor:
        received, row_bytes = rows.new_empty(sum(receive), rows.shape[1]), rows.shape[1] * rows.itemsize
        sizes = ([count * row_bytes for count in counts] for counts in (receive, send))
        group.alltoall_base(as_bytes(received), as_bytes(rows.contiguous()), *sizes).wait()
        return received

    def call(x: torch.Tensor, choices: torch.Tensor) -> Sequence[torch.Tensor]:
        result = device.empty(node.outputs[0].type)
        primitive.fill(
            library, functools.partial(join().wait, primitive.group, all_to_all), x, choices, result
        )
        return [result]

    return communicating(node, call)
