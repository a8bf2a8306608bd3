"""A residual convolutional network (He et al., 2015)."""

from collections.abc import Sequence

from .. import nn, ops
from ..common.dtype import Type, float32, float64
from ..common.initializer import HeNormal
from ..common.tensor import Tensor
from ._parts import dense
from .naming import Renamable

__all__ = ["ResNet"]

_BOTTLENECK = 4


class NormedConvolution(nn.Cell):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int, dtype: Type) -> None:
        super().__init__()
        weights = HeNormal(mode="fan_out", nonlinearity="relu")
        # Not "same", which at stride 2 pads one side more than the other.
        self.convolution = nn.Conv2d(
            inputs, outputs, size, stride, "pad", size // 2, weight_init=weights, dtype=dtype
        )
        # No optimizer keeps masters of the running statistics, so 16 bits would lose their updates.
        self.norm = nn.BatchNorm2d(outputs, dtype=float64 if dtype is float64 else float32)

    def construct(self, x: Tensor) -> Tensor:
        return self.norm(self.convolution(x))


class Block(nn.Cell):
    def __init__(self, inputs: int, outputs: int, stride: int, bottleneck: bool, dtype: Type) -> None:
        super().__init__()
        narrow = outputs // _BOTTLENECK
        if bottleneck:
            sizes = [(inputs, narrow, 1, 1), (narrow, narrow, 3, stride), (narrow, outputs, 1, 1)]
        else:
            sizes = [(inputs, outputs, 3, stride), (outputs, outputs, 3, 1)]
        self.layers = nn.CellList([NormedConvolution(*size, dtype) for size in sizes])
        keeps_shape = inputs == outputs and stride == 1
        self.shortcut = nn.Identity() if keeps_shape else NormedConvolution(inputs, outputs, 1, stride, dtype)

    def construct(self, x: Tensor) -> Tensor:
        *inner, last = self.layers
        y = x
        for layer in inner:
            y = ops.relu(layer(y))
        return ops.relu(last(y) + self.shortcut(x))


class ResNet(Renamable):
    """Images `[batch, channels, height, width]` to logits, `[batch, classes]`. The defaults are ResNet-18's.

    Each stage has `depths` blocks that give `widths` channels, and all but the first halve the image. The last
    layer is the Dense `fc`: replace it to fine-tune for other classes.
    """

    def __init__(
        self,
        *,
        classes: int = 1000,
        depths: Sequence[int] = (2, 2, 2, 2),
        widths: Sequence[int] = (64, 128, 256, 512),
        bottleneck: bool = False,
        channels: int = 3,
        stem_width: int = 64,
        dtype: Type = float32,
    ) -> None:
        super().__init__()
        if len(depths) != len(widths) or min(depths, default=0) < 1:
            raise ValueError(f"each stage should have a depth and a width, but got {depths} and {widths}")
        self.stem = NormedConvolution(channels, stem_width, 7, 2, dtype)
        self.pool = nn.MaxPool2d(3, 2, "pad", 1)
        stages: list[nn.Cell] = []
        for inputs, width, depth in zip([stem_width, *widths], widths, depths, strict=False):
            first = Block(inputs, width, 2 if stages else 1, bottleneck, dtype)
            others = [Block(width, width, 1, bottleneck, dtype) for _ in range(depth - 1)]
            stages.append(nn.SequentialCell([first, *others]))
        self.stages = nn.SequentialCell(stages)
        self.fc = dense(widths[-1], classes, dtype)

    def construct(self, images: Tensor) -> Tensor:
        weight = self.stem.convolution.weight
        x = images.astype(weight.dtype) if weight.itemsize == 2 else images
        x = self.stages(self.pool(ops.relu(self.stem(x))))
        return self.fc(x.mean((2, 3)))
