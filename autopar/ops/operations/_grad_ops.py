"""MindSpore's gradient ops, which old scripts call directly. Each is the gradient of its forward op."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ...common.tensor import Tensor
from ...engine.ir.types import ShapeError
from ..function._spatial import in_format
from ..gradients import linearize
from .nn_ops.convolution import Conv2DTranspose


def _pulled_back(function: Callable[..., Tensor], dout: Tensor, *inputs: Tensor) -> Any:
    """The gradients of `function` by its inputs, or by the only one."""
    out, pullback = linearize(function, inputs)
    if out.shape != dout.shape:
        raise ShapeError(f"the gradient has shape {dout.shape}, but the forward op's output has {out.shape}")
    gradients, _ = pullback(dout)
    return gradients if len(inputs) > 1 else gradients[0]


@dataclass(eq=False)
class Conv2DBackpropFilter(Conv2DTranspose):
    def compute(self, dout: Tensor, x: Tensor, filter_size: Sequence[int]) -> Tensor:
        dout, x = self.arranged(dout=dout, x=x)
        return in_format(self.sweep.kernel(dout, x, self.lengths(filter_size)), self.data_format)
