"""Models with the weights of a folder in Hugging Face's format, here or on their hub."""

import glob
import importlib
import json
import os
import re
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from .. import nn
from ..common.dtype import Type, float32, float_type
from ..common.stored import map_safetensors
from .adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, load_adapter
from .families import family_of
from .families.base import Family
from .lora import LoraLayer
from .naming import give_names
from .weights import load_weights

__all__ = ["from_pretrained"]

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
COMPANIONS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
"""Patterns for the small files that describe a model and its tokenizer."""

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


class PretrainedError(ValueError):
    """A pretrained model that can't be found, read or built."""


def from_hub_extra(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise PretrainedError(f"this needs the package {module}: run `pip install 'autopar[hub]'`") from None


def read_json(file: Path) -> dict[str, Any]:
    try:
        table = json.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise PretrainedError(f"{file}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise PretrainedError(f"{file} is not JSON in UTF-8: {error}") from None
    if not isinstance(table, dict):
        raise PretrainedError(f"{file} should hold a JSON object")
    return table


def read_family(folder: Path) -> Family:
    if not (folder / "config.json").exists():
        if (folder / ADAPTER_CONFIG).exists():
            raise PretrainedError(
                f"{folder.absolute()} holds an adapter alone. Load its base model, and add it with load_adapter, "
                "or in a job as lora.adapter."
            )
        raise PretrainedError(f"{folder.absolute()} is no model's folder: it has no config.json")
    config = read_json(folder / "config.json")
    try:
        return family_of(config)
    except ValueError as error:
        raise PretrainedError(f"{folder / 'config.json'}: {error}") from None


def download(name: str, revision: str | None, *patterns: str, kind: str = "model") -> Path:
    """The folder of a repository in the hub's cache, once it has the files that match. Its name is the commit."""
    hub = from_hub_extra("huggingface_hub")
    try:
        return Path(
            hub.snapshot_download(name, repo_type=kind, revision=revision, allow_patterns=list(patterns))
        )
    except Exception as error:  # its HTTP client's errors pass through, and their classes vary by release
        reason = str(error).strip().partition("\n")[0]
        raise PretrainedError(
            f"there is no file or folder {name}, and it can't be downloaded. Check the name, the revision and the "
            f"network, and for a gated or private {kind} set HF_TOKEN. The cause: {reason}"
        ) from error


def locate(name_or_dir: str | os.PathLike[str], revision: str | None = None, weights: bool = True) -> Path:
    """The model's folder. One on the hub is downloaded into the hub's cache, unless it is there."""
    name, folder = os.fspath(name_or_dir), Path(name_or_dir).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or not _HUB_NAME.fullmatch(name):
        raise PretrainedError(
            f"{name} is neither a folder nor the name of a model, such as distilbert/distilgpt2"
        )
    folder = download(name, revision, *COMPANIONS, ADAPTER_CONFIG)
    named = _named_weights(folder)  # which reads the config, before gigabytes are fetched for nothing
    if weights:
        commit = folder.name
        download(name, commit, *([glob.escape(named)] if named else [WEIGHTS, INDEX]), ADAPTER_WEIGHTS)
        download(name, commit, *(glob.escape(str(file.relative_to(folder))) for file in weight_files(folder)))
    return folder


def _is_inside(file: object) -> bool:
    return isinstance(file, str) and not Path(file).is_absolute() and ".." not in Path(file).parts


def _named_weights(folder: Path) -> str | None:
    file = read_family(folder).transformers_weights
    if file is None or (_is_inside(file) and file.endswith((".safetensors", ".safetensors.index.json"))):
        return file
    raise PretrainedError(
        f"{folder / 'config.json'}: transformers_weights should name a .safetensors or .safetensors.index.json "
        f"file inside the folder, but is {file!r}"
    )


def weight_files(folder: Path) -> list[Path]:
    first = _named_weights(folder) or next((x for x in (WEIGHTS, INDEX) if (folder / x).exists()), None)
    if first is None:
        raise PretrainedError(
            f"{folder} has no {WEIGHTS}. Pickled weights, such as pytorch_model.bin, are never read, since they "
            "can run code. If you trust them, load the model in transformers and call its save_pretrained(DIR)."
        )
    if not first.endswith(".json"):
        return [folder / first]
    weight_map = read_json(folder / first).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map or not all(map(_is_inside, weight_map.values())):
        raise PretrainedError(f"{folder / first}: weight_map should name files inside the model's folder")
    return [folder / file for file in sorted(set(weight_map.values()))]


def _stored_tensors(folder: Path) -> dict[str, np.ndarray]:
    tensors: dict[str, np.ndarray] = {}
    try:
        for file in weight_files(folder):
            own = map_safetensors(file)
            if twice := own.keys() & tensors.keys():
                raise ValueError(
                    f"{min(twice)} is in {file} and in another of the model's files. Remove one."
                )
            tensors |= own
    except OSError as error:
        raise PretrainedError(f"{error.filename}: {error.strerror}") from None
    except ValueError as error:
        raise PretrainedError(str(error)) from None
    return tensors


def described_in(folder: Path, dtype: Type, dropout: float | None) -> nn.Cell:
    """The model of the folder's config.json, with the names of its files but without their weights."""
    family = read_family(folder)
    try:
        model = family.build(dtype, dropout)
    except ValueError as error:
        raise PretrainedError(f"{folder / 'config.json'}: {error}") from None
    give_names(
        model, {parameter: family.stored_name(path) for path, parameter in model.parameters_and_names()}
    )
    return model


def from_pretrained(
    name_or_dir: str | os.PathLike[str],
    dtype: Type = float32,
    *,
    revision: str | None = None,
    dropout: float | None = 0.0,
) -> nn.Cell:
    """A GPT, Llama or ResNet with pretrained weights, from a folder or by its name on the Hugging Face hub.

    The Parameters have the names and shapes that the files give them, and are read when they are first used, each
    rank its own shards. `revision` is a branch, tag or commit on the hub. `dropout` is a language model's rate
    in training, and None takes the rates in its config.json. An adapter beside the weights is added, as by
    `load_adapter`.
    """
    if dtype not in float_type:
        raise TypeError(f"For 'from_pretrained', 'dtype' should be one of {float_type}, but got {dtype!r}")
    folder = locate(name_or_dir, revision)
    model, stored, family = described_in(folder, dtype, dropout), _stored_tensors(folder), read_family(folder)
    try:
        load_weights(model, family, stored)
    except ValueError as error:
        raise PretrainedError(f"{folder}: {error}") from None
    if (folder / ADAPTER_CONFIG).exists():
        _add_adapter(model, folder, dropout)
    return model


def _add_adapter(model: nn.Cell, folder: Path, dropout: float | None) -> None:
    try:
        load_adapter(model, folder)
    except ValueError as error:
        raise PretrainedError(str(error)) from None
    for _, cell in model.cells_and_names():
        if isinstance(cell, LoraLayer) and dropout is not None:
            cell.dropout = dropout
