"""Each position of a call means what it does in MindSpore 2.10, with its default. The file was recorded from it."""

import importlib
import inspect
import json
from pathlib import Path

RECORDED = json.loads(Path(__file__).with_name("signatures.json").read_text())
"""For each name, its positional parameters: `[name]`, or `[name, default]` if that is a number or a string."""


def differences(path, wanted):
    module, _, name = path.rpartition(".")
    parameters = inspect.signature(getattr(importlib.import_module(f"autopar.{module}"), name)).parameters
    positional = [each for each in parameters.values() if each.kind is each.POSITIONAL_OR_KEYWORD]
    # Lacking a last parameter is an error at the call, never another meaning.
    for (key, *default), own in zip(wanted, positional, strict=False):
        if own.name != key or default not in ([], [own.default]):
            yield f"{path}: {own.name}={own.default!r} for {key}={default}"


def test_positions_and_defaults():
    assert len(RECORDED) > 80
    assert [line for item in RECORDED.items() for line in differences(*item)] == []
