"""The modules of a few setters each, such as `op_tuning`, by which MindSpore groups a device's settings."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def add_submodule(path: str, **members: Any) -> None:
    parent, _, name = path.rpartition(".")
    module = sys.modules[path] = ModuleType(path)
    vars(module).update(members, __spec__=ModuleSpec(path, None))
    vars(sys.modules[parent]).update({name: module, "__path__": []})
