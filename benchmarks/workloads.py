"""The workloads' weights and batches, from which both frameworks start."""

from dataclasses import dataclass

import numpy as np

MLP_WIDTHS = (1024, 4096, 4096, 1024)
VOCABULARY, CONTEXT, WIDTH, HEADS, BLOCKS = 256, 128, 256, 4, 4


@dataclass(frozen=True)
class Workload:
    name: str
    weights: list[np.ndarray]
    """Embeddings and (out, in) matrices, in the order of the layers. Biases start at 0, norm scales at 1."""
    x: np.ndarray
    y: np.ndarray
    learning_rate: float
    weight_decay: float = 0.0


NAMES = ("fc", "mlp", "gpt")

FIRST_LOSSES = {
    "fc": (1.99697, 1.99390, 1.98807),
    "mlp": (1.25291, 1.06803, 0.96818),
    "gpt": (5.98642, 5.69166, 5.47421),
}

GIGAFLOPS = {"fc": 6.58, "mlp": 9.13, "gpt": 42.68}
"""In the matrix products of one step."""


def load(name: str) -> Workload:
    generator = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return generator.standard_normal(shape, np.float32)

    def matrices(*shapes: tuple[int, int]) -> list[np.ndarray]:
        return [normal(*shape) * np.float32(shape[1] ** -0.5) for shape in shapes]

    if name == "fc":
        return Workload(name, matrices((256, 512 * 7 * 7)), normal(256, 512, 7, 7), normal(256, 256), 1e-3)
    if name == "mlp":
        weights = matrices(*zip(MLP_WIDTHS[1:], MLP_WIDTHS, strict=False))
        return Workload(name, weights, normal(64, MLP_WIDTHS[0]), normal(64, MLP_WIDTHS[-1]), 1e-4)
    block = [(3 * WIDTH, WIDTH), (WIDTH, WIDTH), (4 * WIDTH, WIDTH), (WIDTH, 4 * WIDTH)]
    weights = matrices((VOCABULARY, WIDTH), (CONTEXT, WIDTH), *block * BLOCKS, (VOCABULARY, WIDTH))
    tokens, labels = generator.integers(VOCABULARY, size=(2, 16, CONTEXT))
    return Workload(name, weights, tokens, labels, 3e-4, weight_decay=0.01)
