"""The workloads' weights and batches, from which every framework starts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import bfloat16

MLP_WIDTHS = (1024, 4096, 4096, 1024)
TINY_WIDTHS = (32, 32, 32, 32)
VOCABULARY, CONTEXT, WIDTH, HEADS, BLOCKS = 256, 128, 256, 4, 4
STAGES = ((32, 32, 1), (32, 64, 2), (64, 128, 2))
"""Of each residual block: the channels in, the channels out and the stride."""
CLASSES = 10

_LLAMA_KEYS = ("layers", "width", "heads", "kv_heads", "mlp_width", "vocabulary", "context")
_LLAMAS = {
    "llama": (2, 512, 8, 2, 1408, 2048, 256),
    "llama-bf16": (2, 512, 8, 2, 1408, 2048, 256),
    "llama-small": (4, 256, 4, 2, 768, 256, 128),
    "llama-0.5b": (8, 2048, 16, 4, 5632, 32000, 2048),
}
ROTARY_BASE, RMS_EPSILON = 10000.0, 1e-6

Shape = tuple[int, ...]


class Case(NamedTuple):
    """A workload, and the factors by which its usual sizes are multiplied."""

    workload: str
    batch: float = 1
    width: float = 1
    depth: float = 1
    """Of gpt, a Llama or a ResNet."""
    length: float = 1
    """Of a Llama's sequences, or the sides of a ResNet's images."""

    @property
    def is_mixed(self) -> bool:
        """Whether it computes in bfloat16, with float32 weights and optimizer state."""
        return self.workload in ("llama-bf16", *DEVICE_NAMES)


@dataclass(frozen=True)
class Workload:
    name: str
    """Of its kind of model."""
    weights: list[np.ndarray]
    """Embeddings, and (out, in, ...) weights, in the order of the layers. Biases start at 0, scales at 1."""
    x: np.ndarray
    y: np.ndarray
    learning_rate: float
    momentum: float = 0.0
    """Of SGD. Without it, the optimizer is AdamW."""
    weight_decay: float = 0.0
    sizes: dict[str, Any] = field(default_factory=dict)
    """The arguments of autopar's bundled model, if it is one."""
    is_mixed: bool = False

    @property
    def classifies(self) -> bool:
        """Whether the loss is the cross-entropy, rather than the mean squared error."""
        return self.y.dtype.kind == "i"

    @property
    def blocks(self) -> int:
        """Of gpt: each has four matrices, and there are three others."""
        return (len(self.weights) - 3) // 4


BASIC_NAMES = ("fc", "mlp", "gpt", "cnn")
NAMES = (*BASIC_NAMES, "llama", "llama-bf16")
DEVICE_NAMES = ("llama-0.5b", "llama-small", "resnet-50")
_BATCHES = {"fc": 256, "mlp": 64, "gpt": 16, "cnn": 64, "tiny": 32, "llama": 2, "llama-bf16": 2}
_BATCHES |= {"llama-0.5b": 8, "llama-small": 32, "resnet-50": 128}

FIRST_LOSSES = {
    "fc": (1.99697, 1.99390, 1.98807),
    "mlp": (1.25291, 1.06803, 0.96818),
    "gpt": (5.98642, 5.69166, 5.47421),
    "cnn": (2.52166, 2.49566, 2.44971),
    "llama": (8.07197, 6.06338, 4.26668),
}

GIGAFLOPS = {"fc": 6.58, "mlp": 9.13, "gpt": 42.68, "cnn": 18.75, "llama": 22.15, "llama-bf16": 22.15}
"""In the matrix products and convolutions of one step."""


def _scaled(size: int, factor: float, multiple: int = 1) -> int:
    return max(1, round(size * factor / multiple)) * multiple


def _llama_shapes(sizes: dict[str, int]) -> list[Shape]:
    width, inner = sizes["width"], sizes["mlp_width"]
    table, square = (sizes["vocabulary"], width), (width, width)
    grouped = (width // sizes["heads"] * sizes["kv_heads"], width)
    block = [square, grouped, grouped, square, (inner, width), (inner, width), (width, inner)]
    return [table, *block * sizes["layers"], table]


def rotary_angles(sizes: dict[str, int]) -> np.ndarray:
    """Of a Llama, `[position, 1, pair of a head's elements]`."""
    head_width = sizes["width"] // sizes["heads"]
    rates = ROTARY_BASE ** (-np.arange(0, head_width, 2) / head_width)
    return np.arange(sizes["context"], dtype=np.float32).reshape(-1, 1, 1) * rates.astype(np.float32)


def bottlenecks(sizes: dict[str, Any]) -> Iterator[tuple[int, int, int]]:
    """Of each of a ResNet's blocks: the channels in, the channels out and the stride."""
    before = sizes["stem_width"]
    for stage, (depth, after) in enumerate(zip(sizes["depths"], sizes["widths"], strict=True)):
        yield before, after, 2 if stage else 1
        yield from [(after, after, 1)] * (depth - 1)
        before = after


def _resnet_shapes(sizes: dict[str, Any]) -> list[Shape]:
    shapes: list[Shape] = [(sizes["stem_width"], 3, 7, 7)]
    for before, after, _ in bottlenecks(sizes):
        narrow = after // 4
        shapes += [(narrow, before, 1, 1), (narrow, narrow, 3, 3), (after, narrow, 1, 1)]
        shapes += [(after, before, 1, 1)] * (before != after)
    return [*shapes, (sizes["classes"], after)]


def load(name: str, batch: float = 1, width: float = 1, depth: float = 1, length: float = 1) -> Workload:
    """Its arguments are the fields of a `Case`."""
    generator = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return generator.standard_normal(shape, np.float32)

    def matrices(*shapes: tuple[int, ...]) -> list[np.ndarray]:
        """For mixed precision they are bfloat16 numbers, so that everyone's master weights start equal."""
        drawn = (normal(*shape) * np.float32(math.prod(shape[1:]) ** -0.5) for shape in shapes)
        return [each.astype(bfloat16).astype(np.float32) if is_mixed else each for each in drawn]

    def wide(size: int) -> int:
        return _scaled(size, width, HEADS)

    rows, is_mixed = _scaled(_BATCHES[name], batch), Case(name).is_mixed
    if name in _LLAMAS:
        sizes: dict[str, Any] = dict(zip(_LLAMA_KEYS, _LLAMAS[name], strict=True))
        sizes |= {
            key: _scaled(sizes[key], width, 2 * sizes["heads"])
            for key in ("width", "mlp_width", "vocabulary")
        }
        sizes |= {"layers": _scaled(sizes["layers"], depth), "context": _scaled(sizes["context"], length)}
        weights = matrices(*_llama_shapes(sizes))
        tokens, labels = generator.integers(sizes["vocabulary"], size=(2, rows, sizes["context"]))
        return Workload("llama", weights, tokens, labels, 3e-4, 0.0, 0.1, sizes, is_mixed)
    if name == "resnet-50":
        sizes = {"classes": 1000, "bottleneck": True, "stem_width": wide(64)}
        sizes["depths"] = [_scaled(blocks, depth) for blocks in (3, 4, 6, 3)]
        sizes["widths"] = [4 * wide(64) << stage for stage in range(4)]
        weights, side = matrices(*_resnet_shapes(sizes)), _scaled(224, length)
        images, labels = normal(rows, 3, side, side), generator.integers(sizes["classes"], size=rows)
        return Workload("resnet", weights, images, labels, 1e-3, 0.9, 0.0, sizes, is_mixed)
    if name == "fc":
        weights = matrices((wide(256), wide(512) * 7 * 7))
        return Workload(name, weights, normal(rows, wide(512), 7, 7), normal(rows, wide(256)), 1e-3, 0.9)
    if name in ("mlp", "tiny"):
        widths = list(map(wide, MLP_WIDTHS if name == "mlp" else TINY_WIDTHS))
        weights = matrices(*zip(widths[1:], widths, strict=False))
        return Workload("mlp", weights, normal(rows, widths[0]), normal(rows, widths[-1]), 1e-4)
    if name == "cnn":
        shapes = [(wide(STAGES[0][0]), 3, 3, 3)]
        for before, after, stride in STAGES:
            before, after = wide(before), wide(after)
            shapes += [(after, before, 3, 3), (after, after, 3, 3)] + [(after, before, 1, 1)] * (stride > 1)
        weights = matrices(*shapes, (CLASSES, after))
        return Workload(
            name, weights, normal(rows, 3, 32, 32), generator.integers(CLASSES, size=rows), 1e-2, 0.9
        )
    size = wide(WIDTH)
    block = [(3 * size, size), (size, size), (4 * size, size), (size, 4 * size)]
    weights = matrices(
        (VOCABULARY, size), (CONTEXT, size), *block * round(BLOCKS * depth), (VOCABULARY, size)
    )
    tokens, labels = generator.integers(VOCABULARY, size=(2, rows, CONTEXT))
    return Workload(name, weights, tokens, labels, 3e-4, weight_decay=0.01)
