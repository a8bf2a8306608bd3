"""Models with the weights of a folder in Hugging Face's format, here or on their hub."""

import importlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from .. import nn
from ..common.dtype import Type, float32, float_type
from ..common.stored import lazy_tensor, map_safetensors
from .families import Family, family_of
from .naming import give_names

__all__ = ["from_pretrained"]

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
COMPANIONS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
"""The small files that describe a model and its tokenizer."""

_HEAD = "lm_head.weight"
_COMMIT = re.compile("[0-9a-f]{40}")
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
        raise PretrainedError(f"{folder.absolute()} is no model's folder: it has no config.json")
    config = read_json(folder / "config.json")
    try:
        return family_of(config)
    except ValueError as error:
        raise PretrainedError(f"{folder / 'config.json'}: {error}") from None


def locate(name_or_dir: str | os.PathLike[str], revision: str | None = None, weights: bool = True) -> Path:
    """The model's folder. One on the hub is downloaded into the hub's cache, unless it is there."""
    name, folder = os.fspath(name_or_dir), Path(name_or_dir).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or not _HUB_NAME.fullmatch(name):
        raise PretrainedError(
            f"{name} is neither a folder nor the name of a model, such as distilbert/distilgpt2"
        )
    hub = from_hub_extra("huggingface_hub")
    if revision and _COMMIT.fullmatch(revision):  # it can't have changed, so the hub needn't be asked
        cached = hub.try_to_load_from_cache(name, WEIGHTS, revision=revision)
        if isinstance(cached, str) and Path(cached).with_name("config.json").exists():
            return Path(cached).parent

    def download(*files: str) -> Path:
        try:
            return Path(hub.snapshot_download(name, revision=revision, allow_patterns=list(files)))
        except Exception as error:  # its HTTP client's errors pass through, and their classes vary by release
            reason = str(error).strip().partition("\n")[0]
            raise PretrainedError(
                f"there is no folder {name}, and it can't be downloaded. Check the name, the revision and the "
                f"network, and for a gated or private model set HF_TOKEN. The cause: {reason}"
            ) from error

    folder = download(*COMPANIONS)
    read_family(folder)  # before gigabytes are fetched for nothing
    revision = folder.name
    return download(WEIGHTS, INDEX, "model-*-of-*.safetensors") if weights else folder


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists():
        files = [WEIGHTS]
    elif (folder / INDEX).exists():
        weight_map = read_json(folder / INDEX).get("weight_map")
        files = sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []
        if not files or any(Path(file).name != file for file in files):
            raise PretrainedError(f"{folder / INDEX}: weight_map should name files in the same folder")
    else:
        raise PretrainedError(
            f"{folder} has no {WEIGHTS}. Pickled weights, such as pytorch_model.bin, are never read, since they "
            "can run code. If you trust them, load the model in transformers and call its save_pretrained(DIR)."
        )
    return [folder / file for file in files]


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


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _weights(stored: Mapping[str, np.ndarray], family: Family, model: nn.Cell) -> dict[str, np.ndarray]:
    """The stored tensors by the Parameters' names, if they are all that the model has and no more."""
    parameters = model.parameters_dict()
    weights = {
        family.prefix + name if family.prefix + name in parameters else name: array
        for name, array in stored.items()
        if not re.fullmatch(family.buffers, name)
    }
    if _HEAD in weights and _HEAD not in parameters:  # tied: the file may have either name, or both
        head, table = weights.pop(_HEAD), family.stored_name("tokens.embedding_table")
        if not np.array_equal(weights.setdefault(table, head)[:8], head[:8]):
            raise ValueError(
                f"{_HEAD} differs from {table}, so set tie_word_embeddings to false in config.json"
            )
    if missing := [name for name in parameters if name not in weights]:
        raise ValueError(f"config.json describes a model with {_some(missing)}, which the weights lack")
    if unused := [name for name in weights if name not in parameters]:
        raise ValueError(f"the model that config.json describes has no place for {_some(unused)}")
    for name, array in weights.items():
        if array.shape != parameters[name].shape:
            raise ValueError(f"{name} is {array.shape}, but config.json makes it {parameters[name].shape}")
        if array.dtype.kind in "iub":
            raise ValueError(f"{name} is {array.dtype}, and autopar doesn't implement quantized weights")
    return weights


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
    in training, and None takes the rates in its config.json.
    """
    if dtype not in float_type:
        raise TypeError(f"For 'from_pretrained', 'dtype' should be one of {float_type}, but got {dtype!r}")
    folder = locate(name_or_dir, revision)
    model, stored, family = described_in(folder, dtype, dropout), _stored_tensors(folder), read_family(folder)
    try:
        weights = _weights(stored, family, model)
    except ValueError as error:
        raise PretrainedError(f"{folder}: {error}") from None
    for name, parameter in model.parameters_dict().items():
        parameter.set_data(lazy_tensor(weights[name], parameter.dtype))
    return model
