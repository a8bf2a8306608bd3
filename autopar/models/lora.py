"""Low-rank adaptation (Hu et al., 2021): the model is frozen, and a small correction to its matrices is trained."""

import math
from collections.abc import Collection, Iterator

import numpy as np

from .. import nn, ops
from ..common.dtype import float32
from ..common.initializer import Uniform, initializer
from ..common.parameter import Parameter
from ..common.tensor import Tensor
from ._parts import TransposedDense
from .naming import give_names

__all__ = ["add_lora"]

Matrix = nn.Dense | TransposedDense


class LoraLayer(nn.Cell):
    """A LoRA layer: `layer(x) + scale * x @ down.T @ up.T`. `up` starts at zero, so at first it changes nothing."""

    def __init__(self, layer: Matrix, rank: int, scale: float) -> None:
        super().__init__()
        inputs, outputs = layer.in_channels, layer.out_channels
        self.layer, self.scale = layer, scale
        # Small updates would be lost in half precision.
        self.down = Parameter(initializer(Uniform(1 / math.sqrt(inputs)), (rank, inputs), float32))
        self.up = Parameter(initializer("zeros", (outputs, rank), float32))

    def construct(self, x: Tensor) -> Tensor:
        narrow = ops.dense(x, self.down.astype(x.dtype)) * self.scale
        return self.layer(x) + ops.dense(narrow, self.up.astype(x.dtype))

    def merged(self) -> np.ndarray:
        """The weight with which the layer alone would compute the same."""
        weight, change = self.layer.weight.asnumpy(), self.scale * self.up.asnumpy() @ self.down.asnumpy()
        change = change.T if isinstance(self.layer, TransposedDense) else change
        return (weight.astype(np.promote_types(weight.dtype, np.float32)) + change).astype(weight.dtype)


def _matrices(model: nn.Cell) -> Iterator[tuple[nn.Cell, str, Matrix]]:
    """The linear layers, each with its parent and its attribute there. As is customary, the head is left out."""
    for _, parent in model.cells_and_names():
        for attribute, cell in parent.name_cells().items():
            if isinstance(parent, LoraLayer):
                raise ValueError("the model has LoRA adapters already")
            is_linear = isinstance(cell, Matrix) and getattr(cell, "activation", None) is None
            if is_linear and cell is not getattr(model, "head", None):
                yield parent, attribute, cell  # type: ignore[misc]


def add_lora(model: nn.Cell, rank: int = 8, alpha: float = 16.0, targets: Collection[str] = ()) -> nn.Cell:
    """Freeze the model, and give each of its matrices a trainable correction of this rank, scaled by `alpha / rank`.

    `targets` chooses matrices by the ends of their names, such as "q_proj" or "attn.c_proj". The model is changed
    in place, and returned. The new Parameters of `NAME.weight` are `NAME.lora_A.weight` and `NAME.lora_B.weight`.
    """
    if rank < 1:
        raise ValueError(f"'rank' should be at least 1, but got {rank}")
    targets = [targets] if isinstance(targets, str) else targets
    names = {parameter: name for name, parameter in model.parameters_and_names()}
    matrices = {names[found[2].weight].removesuffix(".weight"): found for found in _matrices(model)}
    chosen = set() if targets else set(matrices)
    for target in targets:
        if not (matching := {name for name in matrices if f".{name}".endswith(f".{target}")}):
            endings = ", ".join(sorted({name.rpartition(".")[2] for name in matrices}))
            raise ValueError(f"no matrix's name ends in {target!r}. They end in: {endings}")
        chosen |= matching
    for parameter in names:
        parameter.requires_grad = False
    for name, (parent, attribute, layer) in matrices.items():
        if name in chosen:
            setattr(parent, attribute, adapted := LoraLayer(layer, rank, alpha / rank))
            names |= {adapted.down: f"{name}.lora_A.weight", adapted.up: f"{name}.lora_B.weight"}
    give_names(model, names)
    return model


def merged_weights(model: nn.Cell) -> Iterator[tuple[str, np.ndarray]]:
    """The named weights, one at a time, of the equivalent model with its adapters merged."""
    adapters = {cell.layer.weight: cell for _, cell in model.cells_and_names() if isinstance(cell, LoraLayer)}
    added = {parameter for adapter in adapters.values() for parameter in (adapter.down, adapter.up)}
    for name, parameter in model.parameters_and_names():
        if parameter not in added:
            yield name, adapters[parameter].merged() if parameter in adapters else parameter.asnumpy()
