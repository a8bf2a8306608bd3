"""LoRA adapters in the format of Hugging Face's PEFT."""

import json
import math
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
import safetensors.numpy

from .. import nn
from ..common.dtype import float32
from ..common.stored import UNSEALED, lazy_tensor, map_safetensors, seal
from ._parts import TransposedDense
from .lora import LoraLayer, adaptable, add_lora, is_named_by

__all__ = ["load_adapter", "save_adapter"]

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_PREFIX = "base_model.model."
_TENSOR = re.compile(rf"{re.escape(_PREFIX)}(.+)\.lora_[AB]\.weight")
_WITHOUT_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "revision", "task_type", "peft_version", "inference_mode"),
    *(
        "fan_in_fan_out",
        "layers_pattern",
        "megatron_core",
        "qalora_group_size",
        "runtime_config",
        "eva_config",
    ),
}
"""Keys that don't change what a saved adapter computes. PEFT takes `fan_in_fan_out` from the layer's type."""
_IMPLEMENTED = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # the others change the base weights
}


class _Config(msgspec.Struct):
    """The keys of adapter_config.json that are implemented, with PEFT's defaults."""

    r: Annotated[int, msgspec.Meta(ge=1, le=4096)] = 8
    lora_alpha: Annotated[float, msgspec.Meta(gt=0, le=1e36)] = 8.0
    lora_dropout: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 0.0
    use_rslora: bool = False
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None

    def adapts(self, name: str) -> bool:
        """Whether PEFT would give this matrix an adapter."""

        def lists(modules: list[str] | str) -> bool:
            if isinstance(modules, str):
                return modules == "all-linear" or bool(re.fullmatch(modules, name))
            return any(is_named_by(name, ending) for ending in modules)

        layers = self.layers_to_transform
        in_layers = layers in (None, []) or any(f".{layer}." in name for layer in np.atleast_1d(layers or 0))
        return (
            in_layers and lists(self.target_modules or "all-linear") and not lists(self.exclude_modules or [])
        )


@dataclass(frozen=True)
class Adapter:
    """The contents of an adapter's folder."""

    folder: Path
    rank: int
    alpha: float
    dropout: float
    targets: tuple[str, ...]
    """The full names of the adapted matrices."""
    weights: dict[str, np.ndarray]
    """By the names of the Parameters that `add_lora` makes."""

    def fill(self, model: nn.Cell) -> None:
        """Assign the weights to a model whose adapters are on the same matrices, and of the same rank."""
        parameters = {name: each for name, each in model.parameters_and_names() if each.requires_grad}
        for name in sorted(parameters.keys() | self.weights.keys()):
            stored, needed = (
                getattr(each.get(name), "shape", "absent") for each in (self.weights, parameters)
            )
            if stored != needed:
                raise ValueError(
                    f"{self.folder} isn't an adapter of this model: {name} is {stored} there, and {needed} here"
                )
        for name, parameter in parameters.items():
            parameter.set_data(lazy_tensor(self.weights[name], float32))


def _config_in(file: Path) -> _Config:
    try:
        table = msgspec.convert(json.loads(file.read_text(encoding="utf-8-sig")), dict[str, Any])
        for key, setting in table.items():
            is_plain = setting in _IMPLEMENTED[key] if key in _IMPLEMENTED else not setting
            if not is_plain and key not in {*_WITHOUT_EFFECT, *_Config.__struct_fields__}:
                raise ValueError(
                    f"autopar doesn't implement {key} = {json.dumps(setting)}. Merge the adapter into its model "
                    "with PEFT's merge_and_unload, and load that."
                )
        config = msgspec.convert(table, _Config)
        for pattern in (config.target_modules, config.exclude_modules):
            re.compile(pattern if isinstance(pattern, str) else "")
    except (ValueError, RecursionError, re.error) as error:
        raise ValueError(f"{file}: {error}") from None
    return config


def read_adapter(folder: str | os.PathLike[str]) -> Adapter:
    folder = Path(folder).expanduser()
    if not (folder / ADAPTER_CONFIG).is_file():
        raise ValueError(f"{folder} is no adapter's folder: it has no {ADAPTER_CONFIG}")
    config = _config_in(folder / ADAPTER_CONFIG)
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise ValueError(
            f"{folder} has no {ADAPTER_WEIGHTS}. Pickled weights, such as adapter_model.bin, are never read, since "
            "they can run code. If you trust them, load the adapter in PEFT and call its save_pretrained(DIR)."
        )
    stored, targets = map_safetensors(folder / ADAPTER_WEIGHTS), set()
    for name in stored:
        if not (found := _TENSOR.fullmatch(name)):
            raise ValueError(f"{folder / ADAPTER_WEIGHTS}: {name} is no lora_A or lora_B of a linear layer")
        if not config.adapts(found[1]):
            raise ValueError(f"{folder / ADAPTER_WEIGHTS} has {name}, which {ADAPTER_CONFIG} doesn't target")
        targets.add(found[1])
    if not targets:
        raise ValueError(f"{folder / ADAPTER_WEIGHTS} is empty")
    # Rank-stabilized LoRA scales by alpha / sqrt(r).
    alpha = config.lora_alpha * (math.sqrt(config.r) if config.use_rslora else 1)
    weights = {name.removeprefix(_PREFIX): array for name, array in stored.items()}
    return Adapter(folder, config.r, alpha, config.lora_dropout, tuple(sorted(targets)), weights)


def load_adapter(model: nn.Cell, folder: str | os.PathLike[str]) -> nn.Cell:
    """Freeze a pretrained model, and add the LoRA adapter that PEFT or `save_adapter` wrote to this folder.

    The model is changed in place, and returned. The adapter is trainable, and has its config's dropout in training.
    """
    adapter = read_adapter(folder)
    try:
        add_lora(model, adapter.rank, adapter.alpha, adapter.targets, adapter.dropout)
    except ValueError as error:
        raise ValueError(f"{adapter.folder} can't be added to this model: {error}") from None
    adapter.fill(model)
    return model


def shortest_targets(chosen: Collection[str], matrices: Collection[str]) -> list[str]:
    """The names' last parts, such as "q_proj", where those choose no other matrix, and otherwise the names."""
    others = {name.rpartition(".")[2] for name in matrices if name not in chosen}
    return sorted({name if (last := name.rpartition(".")[2]) in others else last for name in chosen})


def save_adapter(
    model: nn.Cell, folder: str | os.PathLike[str], base_model: str | None = None, revision: str | None = None
) -> None:
    """Write a model's LoRA adapters alone, as a folder that PEFT loads. An adapter that is there is not overwritten.

    `base_model` and `revision` name the pretrained model, so that readers can fetch it.
    """
    matrices = adaptable(model)
    layers = {name: found.cell for name, found in matrices.items() if isinstance(found.cell, LoraLayer)}
    if not layers:
        raise ValueError("the model has no LoRA adapters: call add_lora first")
    first = next(iter(layers.values()))
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if hasattr(model, "context") else None,
        "base_model_name_or_path": base_model,
        "revision": revision,
        "r": first.down.shape[0],
        "lora_alpha": int(first.alpha) if float(first.alpha).is_integer() else first.alpha,
        "lora_dropout": first.dropout,
        "target_modules": shortest_targets(layers, matrices),
        "fan_in_fan_out": isinstance(first.layer, TransposedDense),
        "bias": "none",
    }
    weights = {
        f"{_PREFIX}{name}.lora_{letter}.weight": np.ascontiguousarray(parameter.asnumpy())
        for name, layer in layers.items()
        for letter, parameter in (("A", layer.down), ("B", layer.up))
    }
    folder = Path(folder).expanduser()
    if (folder / ADAPTER_CONFIG).exists():
        raise FileExistsError(f"{folder} holds an adapter already. Give another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ADAPTER_WEIGHTS).write_bytes(safetensors.numpy.save(weights, UNSEALED))
    seal(folder / ADAPTER_WEIGHTS)
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n")  # last, so the folder is whole
