"""Low-rank adaptation (Hu et al., 2021): the model is frozen, and a small correction to its matrices is trained."""

import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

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
    """A LoRA layer: `layer(x) + alpha / rank * dropout(x) @ down.T @ up.T`.

    `up` starts at zero, so at first it changes nothing.
    """

    def __init__(self, layer: Matrix, rank: int, alpha: float, dropout: float) -> None:
        super().__init__()
        inputs, outputs = layer.in_channels, layer.out_channels
        self.layer, self.alpha, self.scale, self.dropout = layer, alpha, alpha / rank, dropout
        # Small updates would be lost in half precision.
        self.down = Parameter(initializer(Uniform(1 / math.sqrt(inputs)), (rank, inputs), float32))
        self.up = Parameter(initializer("zeros", (outputs, rank), float32))

    def construct(self, x: Tensor) -> Tensor:
        kept = ops.dropout(x, self.dropout) if self.training and self.dropout else x
        narrow = ops.dense(kept, self.down.astype(x.dtype)) * self.scale
        return self.layer(x) + ops.dense(narrow, self.up.astype(x.dtype))

    def merged(self) -> np.ndarray:
        """The weight with which the layer alone would compute the same."""
        weight, change = self.layer.weight.asnumpy(), self.scale * self.up.asnumpy() @ self.down.asnumpy()
        change = change.T if isinstance(self.layer, TransposedDense) else change
        return (weight.astype(np.promote_types(weight.dtype, np.float32)) + change).astype(weight.dtype)


class Place(NamedTuple):
    """A linear layer, or the LoRA layer around it, and where the model holds it."""

    parent: nn.Cell
    attribute: str
    cell: Matrix | LoraLayer


def adaptable(model: nn.Cell) -> dict[str, Place]:
    """The linear layers, by their weights' names without ".weight".

    As is customary, the head is left out, and so are the routers of mixtures of experts.
    """
    names, places = {parameter: name for name, parameter in model.parameters_and_names()}, {}
    for _, parent in model.cells_and_names():
        children = {} if isinstance(parent, LoraLayer | nn.MixtureOfExperts) else parent.name_cells()
        for attribute, cell in children.items():
            layer: Any = cell.layer if isinstance(cell, LoraLayer) else cell
            is_plain = getattr(layer, "activation", None) is None and layer is not getattr(
                model, "head", None
            )
            if isinstance(cell, Matrix | LoraLayer) and is_plain:
                places[names[layer.weight].removesuffix(".weight")] = Place(parent, attribute, cell)
    return places


def adapter_parameters(model: nn.Cell) -> set[Parameter]:
    layers = (cell for _, cell in model.cells_and_names() if isinstance(cell, LoraLayer))
    return {parameter for layer in layers for parameter in (layer.down, layer.up)}


def is_named_by(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")


def add_lora(
    model: nn.Cell, rank: int = 8, alpha: float = 16.0, targets: Collection[str] = (), dropout: float = 0.0
) -> nn.Cell:
    """Freeze the model, and give each of its matrices a trainable correction of this rank, scaled by `alpha / rank`.

    `targets` chooses matrices by the ends of their names, such as "q_proj" or "attn.c_proj". The model is changed
    in place, and returned. The new Parameters of `NAME.weight` are `NAME.lora_A.weight` and `NAME.lora_B.weight`.
    In training, `dropout` is the share of a correction's inputs that is dropped.
    """
    if rank < 1:
        raise ValueError(f"'rank' should be at least 1, but got {rank}")
    if not 0 <= dropout < 1:
        raise ValueError(f"'dropout' should be at least 0 and below 1, but got {dropout}")
    if adapter_parameters(model):
        raise ValueError("the model has LoRA adapters already")
    targets = [targets] if isinstance(targets, str) else targets
    names = {parameter: name for name, parameter in model.parameters_and_names()}
    matrices = adaptable(model)
    chosen = set() if targets else set(matrices)
    for target in targets:
        if not (matching := {name for name in matrices if is_named_by(name, target)}):
            endings = ", ".join(sorted({name.rpartition(".")[2] for name in matrices}))
            raise ValueError(f"no matrix's name ends in {target!r}. They end in: {endings}")
        chosen |= matching
    for parameter in names:
        parameter.requires_grad = False
    for name, (parent, attribute, layer) in matrices.items():
        if name in chosen and isinstance(layer, Matrix):
            setattr(parent, attribute, adapted := LoraLayer(layer, rank, alpha, dropout))
            names |= {adapted.down: f"{name}.lora_A.weight", adapted.up: f"{name}.lora_B.weight"}
    give_names(model, names)
    return model


def merged_weights(model: nn.Cell) -> Iterator[tuple[str, np.ndarray]]:
    """The named weights, one at a time, of the equivalent model with its adapters merged."""
    adapters = {cell.layer.weight: cell for _, cell in model.cells_and_names() if isinstance(cell, LoraLayer)}
    added = adapter_parameters(model)
    for name, parameter in model.parameters_and_names():
        if parameter not in added:
            yield name, adapters[parameter].merged() if parameter in adapters else parameter.asnumpy()
