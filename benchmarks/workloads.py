"""The workloads' weights and batches, from which every framework starts."""

import math
from dataclasses import dataclass

import numpy as np

MLP_WIDTHS = (1024, 4096, 4096, 1024)
TINY_WIDTHS = (32, 32, 32, 32)
VOCABULARY, CONTEXT, WIDTH, HEADS, BLOCKS = 256, 128, 256, 4, 4
STAGES = ((32, 32, 1), (32, 64, 2), (64, 128, 2))
"""Of each residual block: the channels in, the channels out and the stride."""
CLASSES = 10


@dataclass(frozen=True)
class Workload:
    name: str
    weights: list[np.ndarray]
    """Embeddings, and (out, in, ...) weights, in the order of the layers. Biases start at 0, scales at 1."""
    x: np.ndarray
    y: np.ndarray
    learning_rate: float
    momentum: float = 0.0
    """Of SGD. Without it, the optimizer is AdamW."""
    weight_decay: float = 0.0

    @property
    def classifies(self) -> bool:
        """Whether the loss is the cross-entropy, rather than the mean squared error."""
        return self.y.dtype.kind == "i"

    @property
    def blocks(self) -> int:
        """Of gpt: each has four matrices, and there are three others."""
        return (len(self.weights) - 3) // 4


NAMES = ("fc", "mlp", "gpt", "cnn")
_BATCHES = {"fc": 256, "mlp": 64, "gpt": 16, "cnn": 64, "tiny": 32}

FIRST_LOSSES = {
    "fc": (1.99697, 1.99390, 1.98807),
    "mlp": (1.25291, 1.06803, 0.96818),
    "gpt": (5.98642, 5.69166, 5.47421),
    "cnn": (2.52166, 2.49566, 2.44971),
}

GIGAFLOPS = {"fc": 6.58, "mlp": 9.13, "gpt": 42.68, "cnn": 18.75}
"""In the matrix products and convolutions of one step."""


def load(name: str, batch: float = 1, width: float = 1, depth: float = 1) -> Workload:
    """With the usual batch size, layer widths and, for gpt, number of blocks multiplied by these factors."""
    generator = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return generator.standard_normal(shape, np.float32)

    def matrices(*shapes: tuple[int, ...]) -> list[np.ndarray]:
        return [normal(*shape) * np.float32(math.prod(shape[1:]) ** -0.5) for shape in shapes]

    def wide(size: int) -> int:
        return max(1, round(size * width / HEADS)) * HEADS

    rows = max(1, round(_BATCHES[name] * batch))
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
