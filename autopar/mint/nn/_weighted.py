"""Layers with Parameters."""

from collections.abc import Sequence
from typing import Any, ClassVar

from ... import context, ops
from ...common.dtype import Type, float32, int64
from ...common.initializer import Normal, initializer
from ...common.parameter import Parameter
from ...common.tensor import Tensor
from ...communication import GlobalComm, get_rank
from ...nn import Cell
from ...nn.layer._weights import weight_and_bias, weight_of
from ...ops._base import call_as
from ...ops._settings import at_least, choice, per_axis
from ...ops.function._operands import like, require_ndim
from . import functional as F

__all__ = [
    "BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "Conv1d", "Conv2d", "Conv3d", "ConvTranspose2d", "Embedding",
    "GroupNorm", "LayerNorm", "Linear", "PReLU", "SyncBatchNorm",
]  # fmt: skip

Dtype = Type | None


def _like(x: Tensor, *weights: Tensor | None) -> list[Any]:
    return [None if weight is None else like(weight, x) for weight in weights]


def _affine(is_wanted: bool, shape: Sequence[int], dtype: Dtype) -> list[Parameter | None]:
    return [weight_of(init, shape, dtype or float32) if is_wanted else None for init in ("ones", "zeros")]


class Linear(Cell):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        weight_init: Any = None,
        bias_init: Any = None,
        dtype: Dtype = None,
    ) -> None:
        super().__init__()
        self.in_features = at_least("in_features", in_features)
        self.out_features = at_least("out_features", out_features)
        self.weight, self.bias = weight_and_bias(
            (out_features, in_features), out_features, weight_init, bias_init, bias, dtype or float32
        )

    def construct(self, input: Tensor) -> Tensor:
        return F.linear(input, *_like(input, self.weight, self.bias))


class _Convolution(Cell):
    _rank: ClassVar[int]
    _is_transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        dtype: Dtype = None,
    ) -> None:
        super().__init__()
        if in_channels % at_least("groups", groups) or out_channels % groups:
            raise ValueError(f"'groups' {groups} should divide {in_channels} and {out_channels} channels")
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = per_axis("kernel_size", kernel_size, self._rank)
        self.stride, self.dilation = (
            per_axis("stride", stride, self._rank),
            per_axis("dilation", dilation, self._rank),
        )
        self.padding = padding if isinstance(padding, str) else per_axis("padding", padding, self._rank, 0)
        if padding == "same" and max(self.stride) > 1:
            raise ValueError(f"padding='same' needs a stride of 1, but got {stride}")
        modes = ("zeros",) if self._is_transposed else ("zeros", "reflect", "replicate", "circular")
        self.padding_mode = choice("padding_mode", padding_mode, modes)
        first, second = (in_channels, out_channels) if self._is_transposed else (out_channels, in_channels)
        shape = (first, second // groups, *self.kernel_size)
        self.weight, self.bias = weight_and_bias(shape, out_channels, None, None, bias, dtype or float32)

    def construct(self, input: Tensor) -> Tensor:
        padding: Any = self.padding
        if self.padding_mode != "zeros" and padding != "valid":
            spans = [(size - 1) * gap for size, gap in zip(self.kernel_size, self.dilation, strict=True)]
            totals = spans if padding == "same" else [2 * side for side in padding]
            sides = [side for total in totals[::-1] for side in (total // 2, total - total // 2)]
            input, padding = F.pad(input, sides, self.padding_mode), 0
        weight, bias = _like(input, self.weight, self.bias)
        convolve = (F.conv1d, F.conv2d, F.conv3d)[self._rank - 1]
        return convolve(input, weight, bias, self.stride, padding, self.dilation, self.groups)


class Conv1d(_Convolution):
    _rank = 1


class Conv2d(_Convolution):
    _rank = 2


class Conv3d(_Convolution):
    _rank = 3


class ConvTranspose2d(_Convolution):
    _rank, _is_transposed = 2, True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Any = 1,
        padding_mode: str = "zeros",
        dtype: Dtype = None,
    ) -> None:
        settings = stride, padding, dilation, groups, bias, padding_mode, dtype
        super().__init__(in_channels, out_channels, kernel_size, *settings)
        self.output_padding = output_padding

    def construct(self, input: Tensor) -> Tensor:
        settings = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return F.conv_transpose2d(input, *_like(input, self.weight, self.bias), *settings)


class Embedding(Cell):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        dtype: Dtype = None,
    ) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim, self.padding_idx = num_embeddings, embedding_dim, padding_idx
        self.max_norm, self.norm_type, self.scale_grad_by_freq = max_norm, norm_type, scale_grad_by_freq
        init, shape = Normal(1.0) if _weight is None else _weight, (num_embeddings, embedding_dim)
        self.weight = Parameter(
            initializer(init, shape, dtype or getattr(_weight, "dtype", float32)), None, not _freeze
        )
        if padding_idx is not None and _weight is None:
            self.weight[padding_idx] = 0

    def construct(self, input: Tensor) -> Tensor:
        return F.embedding(
            input, self.weight, self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq
        )


class PReLU(Cell):
    def __init__(self, num_parameters: int = 1, init: float = 0.25, dtype: Dtype = None) -> None:
        super().__init__()
        self.num_parameters, self.weight = (
            num_parameters,
            weight_of(init, (num_parameters,), dtype or float32),
        )

    def construct(self, input: Tensor) -> Tensor:
        return F.prelu(input, self.weight)


class LayerNorm(Cell):
    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        dtype: Dtype = None,
    ) -> None:
        super().__init__()
        shape = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
        self.normalized_shape, self.eps, self.elementwise_affine = shape, eps, elementwise_affine
        self.weight, shift = _affine(elementwise_affine, shape, dtype)
        self.bias = shift if bias else None

    def construct(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class GroupNorm(Cell):
    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True, dtype: Dtype = None
    ) -> None:
        super().__init__()
        self.num_groups, self.num_channels, self.eps, self.affine = num_groups, num_channels, eps, affine
        self.weight, self.bias = _affine(affine, (num_channels,), dtype)

    def construct(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class _BatchNorm(Cell):
    """`momentum` weights the new statistics. With None, the running ones are the mean of all so far."""

    _dimensions: ClassVar[tuple[int, ...]]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        dtype: Dtype = None,
    ) -> None:
        super().__init__()
        self.num_features, self.eps, self.momentum = at_least("num_features", num_features), eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self.weight, self.bias = _affine(affine, (num_features,), dtype)
        self.running_mean, self.running_var = _affine(track_running_stats, (num_features,), dtype)[::-1]
        self.num_batches_tracked = Parameter(Tensor(0, int64)) if track_running_stats else None
        for state in (self.running_mean, self.running_var, self.num_batches_tracked):
            if state is not None:
                state.requires_grad = False

    def construct(self, input: Tensor) -> Tensor:
        call_as(type(self).__name__, require_ndim, "input", input, *self._dimensions)
        momentum: Any = self.momentum or 0.0
        if self.training and self.num_batches_tracked is not None:
            count = ops.assign_add(self.num_batches_tracked, 1)
            momentum = 1 / count if self.momentum is None else momentum
        return self._normalized(input, self.training or not self.track_running_stats, momentum)

    def _normalized(self, x: Tensor, by_batch: bool, momentum: Any) -> Tensor:
        return F.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, by_batch, momentum, self.eps
        )


class BatchNorm1d(_BatchNorm):
    _dimensions = (2, 3)


class BatchNorm2d(_BatchNorm):
    _dimensions = (4,)


class BatchNorm3d(_BatchNorm):
    _dimensions = (5,)


class SyncBatchNorm(_BatchNorm):
    """By the batch of all ranks. Where each has its own tensors, they are gathered, and must have one shape."""

    _dimensions = (2, 3, 4, 5)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: str | None = None,
        dtype: Dtype = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, dtype)
        self.process_group = process_group

    def _normalized(self, x: Tensor, by_batch: bool, momentum: Any) -> Tensor:
        if not self.training or context._tensors_are_global() or context._options().ranks == 1:
            return super()._normalized(x, by_batch, momentum)
        group = self.process_group or GlobalComm.WORLD_COMM_GROUP
        whole = super()._normalized(ops.all_gather(x, group), by_batch, momentum)
        return whole.narrow(0, get_rank(group) * len(x), len(x))
