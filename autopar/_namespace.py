"""Packages that gather the public names of their modules."""

import sys
from types import ModuleType


def publish(name: str, *submodules: str) -> None:
    """Make the module's `__all__` the names that it has imported, and the given submodules."""
    members = vars(sys.modules[name])
    gathered = [
        key
        for key, member in members.items()
        if not key.startswith("_") and not isinstance(member, ModuleType) and member is not publish
    ]
    members["__all__"] = sorted([*gathered, *submodules])
