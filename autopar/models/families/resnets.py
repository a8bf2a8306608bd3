"""The configs and names of ResNets, as transformers and timm save them."""

from typing import Any, ClassVar, Literal

from ... import nn
from ...common.dtype import Type
from ..resnet import ResNet
from .base import Depth, Family, Size


class TransformersResNet(Family):
    depths: tuple[Depth, ...] = (3, 4, 6, 3)
    hidden_sizes: tuple[Size, ...] = (256, 512, 1024, 2048)
    layer_type: Literal["basic", "bottleneck"] = "bottleneck"
    embedding_size: Size = 64
    num_channels: Size = 3
    id2label: dict[str, Any] | None = None

    only: ClassVar[dict[str, Any]] = {
        "hidden_act": "relu",
        "downsample_in_first_stage": False,
        "downsample_in_bottleneck": False,
    }
    renamings: ClassVar[dict[str, Any]] = {
        "^stem": "resnet.embedder.embedder",
        r"\.layers\.": ".layer.",
        r"^stages\.(\d+)": r"resnet.encoder.stages.\1.layers",
        r"\.norm\.": ".normalization.",
        "^fc": "classifier.1",
    }

    def build(self, dtype: Type, dropout: float | None) -> nn.Cell:
        return ResNet(
            classes=len(self.id2label or ()) or 2,  # a config leaves out the labels of two classes
            depths=self.depths,
            widths=self.hidden_sizes,
            bottleneck=self.layer_type == "bottleneck",
            channels=self.num_channels,
            stem_width=self.embedding_size,
            dtype=dtype,
        )


class TimmResNet(Family):
    architecture: Literal["resnet18", "resnet34", "resnet50", "resnet101", "resnet152"]
    num_classes: Size = 1000

    only: ClassVar[dict[str, Any]] = {"global_pool": "avg", "model_args": {}}
    renamings: ClassVar[dict[str, Any]] = {
        "^stem": "layers.0",
        r"^stages\.(\d+)": lambda found: f"layer{int(found[1]) + 1}",
        r"layers\.(\d)\.convolution": lambda found: f"conv{int(found[1]) + 1}",
        r"layers\.(\d)\.norm": lambda found: f"bn{int(found[1]) + 1}",
        "shortcut.convolution": "downsample.0",
        "shortcut.norm": "downsample.1",
    }

    def build(self, dtype: Type, dropout: float | None) -> nn.Cell:
        layers = int(self.architecture.removeprefix("resnet"))
        depths = {18: (2, 2, 2, 2), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}.get(layers, (3, 4, 6, 3))
        widths = [(256 if layers >= 50 else 64) << stage for stage in range(4)]
        return ResNet(
            classes=self.num_classes, depths=depths, widths=widths, bottleneck=layers >= 50, dtype=dtype
        )
