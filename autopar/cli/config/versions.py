"""The versions of the config's format. An older file is upgraded by stating the defaults that it had."""

import warnings
from typing import Any

from ...engine.util.toml import SettingsError

VERSION = 2

DEFAULTS_OF_VERSION_1: dict[str, Any] = {
    "model.context": 64,
    "train.clip_norm": 0.0,
}


def upgraded(table: dict[str, Any], where: str) -> dict[str, Any]:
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
    table = table | {"version": VERSION}
    for key, default in DEFAULTS_OF_VERSION_1.items():
        section, name = key.split(".")
        if isinstance(given := table.get(section, {}), dict):
            table[section] = {name: default} | given
    return table
