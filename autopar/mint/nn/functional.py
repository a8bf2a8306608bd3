"""The functions of layers and losses."""

from collections.abc import Callable, Sequence
from typing import Any

from ... import ops
from ..._namespace import leave_out_names
from ...common.dtype import Type
from ...common.tensor import Tensor
from ...ops import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    conv_transpose2d,
    cosine_embedding_loss,
    cross_entropy,
    fold,
    grid_sample,
    group_norm,
    hardshrink,
    hardsigmoid,
    hardswish,
    interpolate,
    l1_loss,
    layer_norm,
    mse_loss,
    pixel_shuffle,
    prelu,
    soft_margin_loss,
    softplus,
    softshrink,
    unfold,
)
from ...ops._base import known
from ...ops.function.pooling import batched
from .._arrays import flatten
from .._maths import tanh, unary

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d",
    "adaptive_max_pool2d", "avg_pool1d", "avg_pool2d", "avg_pool3d", "batch_norm", "binary_cross_entropy",
    "binary_cross_entropy_with_logits", "conv1d", "conv2d", "conv3d", "conv_transpose2d", "cosine_embedding_loss",
    "cross_entropy", "dropout", "dropout2d", "elu", "elu_", "embedding", "flatten", "fold", "gelu", "glu",
    "grid_sample", "group_norm", "hardshrink", "hardsigmoid", "hardswish", "hardtanh", "hardtanh_", "interpolate",
    "kl_div", "l1_loss", "layer_norm", "leaky_relu", "linear", "log_softmax", "logsigmoid", "max_pool2d", "mish",
    "mse_loss", "nll_loss", "normalize", "one_hot", "pad", "pixel_shuffle", "prelu", "relu", "relu6", "relu_",
    "selu", "sigmoid", "sigmoid_", "silu", "smooth_l1_loss", "soft_margin_loss", "softmax", "softplus",
    "softshrink", "tanh", "threshold", "threshold_", "unfold", "upsample",
]  # fmt: skip

leave_out_names(__name__, "max_unpool2d")

Weight = Tensor | None


def _result(input: Tensor, result: Tensor, inplace: bool) -> Tensor:
    return input.copy_(result) if inplace else result


def _activation(op: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda input, inplace=False: _result(input, op(input), inplace)


relu, relu6, silu = map(_activation, (ops.relu, ops.relu6, ops.silu))
sigmoid, logsigmoid, mish, selu = map(unary, (ops.sigmoid, ops.logsigmoid, ops.mish, ops.selu))
relu_, sigmoid_ = map(unary, (lambda x: relu(x, True), Tensor.sigmoid_))


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return _result(input, ops.elu(input, alpha), inplace)


def elu_(input: Tensor, alpha: float = 1.0) -> Tensor:
    return elu(input, alpha, True)


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    return _result(input, ops.hardtanh(input, min_val, max_val), inplace)


def hardtanh_(input: Tensor, min_val: float = -1, max_val: float = 1) -> Tensor:
    return hardtanh(input, min_val, max_val, True)


def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    return _result(input, ops.threshold(input, threshold, value), inplace)


def threshold_(input: Tensor, threshold: float, value: float) -> Tensor:
    return input.copy_(ops.threshold(input, threshold, value))


def leaky_relu(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    return ops.where(input > 0, input, input * negative_slope)


def gelu(input: Tensor, *, approximate: str = "none") -> Tensor:
    return ops.gelu(input, approximate)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    return ops.glu(input, dim)


def softmax(input: Tensor, dim: int | None = None, dtype: Type | None = None) -> Tensor:
    return ops.softmax(input, -1 if dim is None else dim, dtype)


def log_softmax(input: Tensor, dim: int | None = None, *, dtype: Type | None = None) -> Tensor:
    return ops.log_softmax(
        input.to(dtype or input.dtype), int(input.ndim not in (0, 1, 3)) if dim is None else dim
    )


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return _result(input, ops.dropout(input, p, training), inplace)


def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return _result(input, ops.dropout2d(input, p, training), inplace)


def linear(input: Tensor, weight: Tensor, bias: Weight = None) -> Tensor:
    return ops.dense(input, weight, bias)


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
) -> Tensor:
    if max_norm is not None or scale_grad_by_freq:
        raise NotImplementedError("For 'embedding', autopar has neither 'max_norm' nor 'scale_grad_by_freq'")
    return ops.embedding(input, weight, padding_idx)


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    return ops.one_hot(tensor, int(known(tensor).max()) + 1 if num_classes == -1 else num_classes)


def _convolution(rank: int, op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def convolution(
        input: Tensor,
        weight: Tensor,
        bias: Weight = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        mode, sides = (padding, 0) if isinstance(padding, str) else ("pad", padding)
        return batched(rank, lambda x: op(x, weight, bias, stride, mode, sides, dilation, groups), input)

    return convolution


conv1d, conv2d, conv3d = map(_convolution, (1, 2, 3), (ops.conv1d, ops.conv2d, ops.conv3d))


def _average_pool(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def pool(
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        return op(
            input, kernel_size, stride or kernel_size, padding, ceil_mode, count_include_pad, divisor_override
        )

    return pool


avg_pool1d, avg_pool2d, avg_pool3d = map(_average_pool, (ops.avg_pool1d, ops.avg_pool2d, ops.avg_pool3d))


def max_pool2d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    found = ops.max_pool2d(input, kernel_size, stride, padding, dilation, return_indices, ceil_mode)
    return (found[0], found[1].long()) if return_indices else found


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    return ops.pad(input, pad, mode, value)


def upsample(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    return interpolate(input, size, scale_factor, mode, align_corners)


def batch_norm(
    input: Tensor,
    running_mean: Weight,
    running_var: Weight,
    weight: Weight = None,
    bias: Weight = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not training and (running_mean is None or running_var is None):
        raise ValueError("For 'batch_norm', give 'running_mean' and 'running_var', or set 'training'")
    given = zip((running_mean, running_var, weight, bias), (0.0, 1.0, 1.0, 0.0), strict=True)
    mean, variance, scale, shift = (ops.full(input.shape[1:2], fill) if x is None else x for x, fill in given)
    return ops.batch_norm(input, mean, variance, scale, shift, training, momentum, eps)


def normalize(input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Tensor:
    return input / ops.vector_norm(input, p, dim, True).clamp(eps)


def nll_loss(
    input: Tensor, target: Tensor, weight: Weight = None, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    return ops.nll_loss(input, target, weight, ignore_index, reduction)


def smooth_l1_loss(input: Tensor, target: Tensor, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    return ops.smooth_l1_loss(input, target, beta, reduction) if beta else l1_loss(input, target, reduction)


def kl_div(input: Tensor, target: Tensor, reduction: str = "mean", log_target: bool = False) -> Tensor:
    return ops.kl_div(input, target.exp() if log_target else target, reduction)


def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Weight = None, reduction: str = "mean"
) -> Tensor:
    return ops.binary_cross_entropy(input, target, weight, reduction)


def binary_cross_entropy_with_logits(
    input: Tensor, target: Tensor, weight: Weight = None, reduction: str = "mean", pos_weight: Weight = None
) -> Tensor:
    return ops.binary_cross_entropy_with_logits(input, target, weight, pos_weight, reduction)
