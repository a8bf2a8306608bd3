"""The versions of the config's format. An older file is upgraded by stating the defaults that it had."""

import warnings
from typing import Any

from ...engine.util.toml import SettingsError

VERSION = 2

DEFAULTS_OF_VERSION_1: dict[str, Any] = {
    "model.context": 64,
    "train.clip_norm": 0.0,
}


_DATA_OF_A_VERSION_1_RUN = {
    "isolate": False,
    "tokenizer": "json",
    "chat": "never",
    "strict": False,
    "stream": "never",
    "ignore": [
        *("system", "system_prompt", "system_message", "history", "label", "weight", "train", "loss"),
        *("tools", "functions", "documents", "chat_template_kwargs", "conversations", "conversation"),
    ],
}
"""How a run of version 1 read its data. A new run of an old config reads it as any other does."""


def _with_data_of_version_1(table: dict[str, Any], is_of_run: bool) -> dict[str, Any]:
    model, data = table.get("model", {}), table.get("data", {})
    if not (isinstance(model, dict) and isinstance(data, dict)):
        return table
    is_json = str(data.get("path")).lower().endswith((".jsonl", ".ndjson", ".json"))
    # A new model read JSON as plain text, and any model all other files.
    if data.get("format", "auto") == "auto" and (not model.get("pretrained") if is_json else is_of_run):
        data = data | {"format": "text"}
    return table | {"data": _DATA_OF_A_VERSION_1_RUN | data if is_of_run else data}


def upgraded(table: dict[str, Any], where: str, is_of_run: bool = False) -> dict[str, Any]:
    """A file's table in the present version, with the same meaning. A file that names no version is of the first."""
    version = table.get("version", 1)
    if type(version) is int and version > VERSION:
        raise SettingsError(f"{where}: version {version} is newer than this release reads. Upgrade autopar.")
    if type(version) is not int or version != 1:
        return table
    if isinstance(model := table.get("model"), dict) and model.get("pretrained") and "context" not in model:
        warnings.warn(
            f"{where} is of version 1, so model.context is {DEFAULTS_OF_VERSION_1['model.context']}. For one that "
            f"suits the model, begin the file with `version = {VERSION}`.",
            stacklevel=1,
        )
    table = _with_data_of_version_1(table, is_of_run) | {"version": VERSION}
    for key, default in DEFAULTS_OF_VERSION_1.items():
        section, name = key.split(".")
        if isinstance(given := table.get(section, {}), dict):
            table[section] = {name: default} | given
    return table
