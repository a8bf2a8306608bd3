"""Layers without Parameters. Each is a function, whose other arguments become the layer's settings."""

import inspect
from collections.abc import Callable
from typing import Any

from ...common.tensor import Tensor
from ...nn import Cell
from . import functional as F

__all__ = [
    "ELU", "GELU", "GLU", "SELU", "AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d", "AdaptiveMaxPool2d", "AvgPool1d", "AvgPool2d", "AvgPool3d", "BCELoss",
    "BCEWithLogitsLoss", "ConstantPad1d", "ConstantPad2d", "ConstantPad3d", "CosineEmbeddingLoss",
    "CrossEntropyLoss", "Dropout", "Dropout2d", "Flatten", "Fold", "Hardshrink", "Hardsigmoid", "Hardswish",
    "Hardtanh", "Identity", "KLDivLoss", "L1Loss", "LogSigmoid", "LogSoftmax", "MSELoss", "MaxPool2d", "Mish",
    "NLLLoss", "PixelShuffle", "ReLU", "ReLU6", "ReflectionPad1d", "ReflectionPad2d", "ReflectionPad3d",
    "ReplicationPad1d", "ReplicationPad2d", "ReplicationPad3d", "SiLU", "Sigmoid", "SmoothL1Loss",
    "SoftMarginLoss", "Softmax", "Softshrink", "Tanh", "Threshold", "Unfold", "Upsample", "UpsamplingBilinear2d",
    "UpsamplingNearest2d", "ZeroPad1d", "ZeroPad2d", "ZeroPad3d",
]  # fmt: skip

_INPUTS = ("input", "input1", "input2", "target")


def _layer(name: str, function: Callable[..., Any]) -> type[Cell]:
    """The Cell for a function. An argument `training` is the Cell's own."""
    settings = {
        key: each for key, each in inspect.signature(function).parameters.items() if key not in _INPUTS
    }
    own = [
        each.replace(kind=each.POSITIONAL_OR_KEYWORD) for key, each in settings.items() if key != "training"
    ]
    signature = inspect.Signature([inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD), *own])

    def __init__(self: Cell, *args: Any, **kwargs: Any) -> None:
        Cell.__init__(self)
        try:
            bound = signature.bind(self, *args, **kwargs)
        except TypeError as error:
            raise TypeError(f"For '{name}', {error}") from None
        bound.apply_defaults()
        for each in own:
            setattr(self, each.name, bound.arguments[each.name])

    def construct(self: Cell, *inputs: Tensor, **named: Tensor) -> Any:
        return function(*inputs, **named, **{key: getattr(self, key) for key in settings})

    vars(__init__)["__signature__"] = signature
    return type(name, (Cell,), {"__init__": __init__, "construct": construct, "__module__": __name__})


def _padding_layers(prefix: str, mode: str, has_value: bool = False) -> list[type[Cell]]:
    def of_rank(rank: int) -> Callable[..., Tensor]:
        def padded(input: Tensor, padding: Any, value: float) -> Tensor:
            return F.pad(input, (padding,) * 2 * rank if isinstance(padding, int) else padding, mode, value)

        return padded if has_value else lambda input, padding: padded(input, padding, 0)

    return [_layer(f"{prefix}Pad{rank}d", of_rank(rank)) for rank in (1, 2, 3)]


def _max_pool(
    input: Tensor,
    kernel_size: Any = 1,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    return_indices: bool = False,
    ceil_mode: bool = False,
) -> Any:
    return F.max_pool2d(input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


class Identity(Cell):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def construct(self, input: Any) -> Any:
        return input


ELU = _layer("ELU", F.elu)
GELU = _layer("GELU", F.gelu)
GLU = _layer("GLU", F.glu)
Hardshrink = _layer("Hardshrink", F.hardshrink)
Hardsigmoid = _layer("Hardsigmoid", F.hardsigmoid)
Hardswish = _layer("Hardswish", F.hardswish)
Hardtanh = _layer("Hardtanh", F.hardtanh)
LogSigmoid = _layer("LogSigmoid", F.logsigmoid)
LogSoftmax = _layer("LogSoftmax", lambda input, dim=None: F.log_softmax(input, dim))
Mish = _layer("Mish", F.mish)
ReLU = _layer("ReLU", F.relu)
ReLU6 = _layer("ReLU6", F.relu6)
SELU = _layer("SELU", F.selu)
Sigmoid = _layer("Sigmoid", F.sigmoid)
SiLU = _layer("SiLU", F.silu)
Softmax = _layer("Softmax", lambda input, dim=None: F.softmax(input, dim))
Softshrink = _layer("Softshrink", F.softshrink)
Tanh = _layer("Tanh", F.tanh)
Threshold = _layer("Threshold", F.threshold)

Dropout = _layer("Dropout", F.dropout)
Dropout2d = _layer("Dropout2d", F.dropout2d)
Flatten = _layer("Flatten", lambda input, start_dim=1, end_dim=-1: F.flatten(input, start_dim, end_dim))
Fold = _layer("Fold", F.fold)
PixelShuffle = _layer("PixelShuffle", F.pixel_shuffle)
Unfold = _layer("Unfold", F.unfold)
Upsample = _layer("Upsample", F.interpolate)
UpsamplingNearest2d = _layer(
    "UpsamplingNearest2d", lambda input, size=None, scale_factor=None: F.upsample(input, size, scale_factor)
)
UpsamplingBilinear2d = _layer(
    "UpsamplingBilinear2d",
    lambda input, size=None, scale_factor=None: F.upsample(input, size, scale_factor, "bilinear", True),
)
ConstantPad1d, ConstantPad2d, ConstantPad3d = _padding_layers("Constant", "constant", has_value=True)
ZeroPad1d, ZeroPad2d, ZeroPad3d = _padding_layers("Zero", "constant")
ReflectionPad1d, ReflectionPad2d, ReflectionPad3d = _padding_layers("Reflection", "reflect")
ReplicationPad1d, ReplicationPad2d, ReplicationPad3d = _padding_layers("Replication", "replicate")

AdaptiveAvgPool1d = _layer("AdaptiveAvgPool1d", F.adaptive_avg_pool1d)
AdaptiveAvgPool2d = _layer("AdaptiveAvgPool2d", F.adaptive_avg_pool2d)
AdaptiveAvgPool3d = _layer("AdaptiveAvgPool3d", F.adaptive_avg_pool3d)
AdaptiveMaxPool1d = _layer("AdaptiveMaxPool1d", F.adaptive_max_pool1d)
AdaptiveMaxPool2d = _layer("AdaptiveMaxPool2d", F.adaptive_max_pool2d)
AvgPool1d = _layer("AvgPool1d", F.avg_pool1d)
AvgPool2d = _layer("AvgPool2d", F.avg_pool2d)
AvgPool3d = _layer("AvgPool3d", F.avg_pool3d)
MaxPool2d = _layer("MaxPool2d", _max_pool)

BCELoss = _layer("BCELoss", F.binary_cross_entropy)
BCEWithLogitsLoss = _layer("BCEWithLogitsLoss", F.binary_cross_entropy_with_logits)
CosineEmbeddingLoss = _layer("CosineEmbeddingLoss", F.cosine_embedding_loss)
CrossEntropyLoss = _layer("CrossEntropyLoss", F.cross_entropy)
KLDivLoss = _layer("KLDivLoss", F.kl_div)
L1Loss = _layer("L1Loss", F.l1_loss)
MSELoss = _layer("MSELoss", F.mse_loss)
NLLLoss = _layer("NLLLoss", F.nll_loss)
SmoothL1Loss = _layer("SmoothL1Loss", F.smooth_l1_loss)
SoftMarginLoss = _layer("SoftMarginLoss", F.soft_margin_loss)
