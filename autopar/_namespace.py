"""The public namespaces: what they export, and what they say of a name that they lack."""

import difflib
import functools
import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn


def publish(name: str, *submodules: str) -> None:
    """Set a module's `__all__` to the names that it has imported and the given submodules.

    The module and those submodules also get a `__getattr__` that explains a missing name.
    """
    members = vars(sys.modules[name])
    gathered = [
        key
        for key, member in members.items()
        if not key.startswith("_")
        and not isinstance(member, ModuleType | LeftOut)
        and getattr(member, "__module__", None) != __name__
    ]
    members["__all__"] = sorted([*gathered, *submodules])
    for module in (sys.modules[name], *(members[key] for key in submodules)):
        vars(module)["__getattr__"] = functools.partial(_submodule, module.__name__)


def _submodule(package: str, name: str) -> ModuleType:
    """Import a submodule on first use: scripts write `mindspore.log` without importing it."""
    path = f"{package}.{name}"
    if name.startswith("__") or not name.isidentifier():
        raise AttributeError(f"module '{package}' has no attribute '{name}'")
    try:
        return importlib.import_module(path)
    except ModuleNotFoundError as error:
        if error.name != path:
            raise
    raise AttributeError(missing_name_message(path))


def missing_name_message(path: str) -> str:
    parent, _, name = path.rpartition(".")
    nearest = difflib.get_close_matches(name, dir(sys.modules[parent]), n=1, cutoff=0.8)
    hint = f" The nearest name is '{nearest[0]}'." if nearest else ""
    return (
        f"{parent} has no '{name}'. If MindSpore has it, it is a part that autopar does not implement.{hint}"
    )


class LeftOut:
    """A name of MindSpore's that can be imported, and raises when used.

    Scripts often import names for a feature that they never run.
    """

    def __init__(self, path: str) -> None:
        self._refusal = f"MindSpore has {path.partition('.')[2]}, but autopar does not implement it."

    def __repr__(self) -> str:
        return f"<{self._refusal}>"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{vars(self).get('_refusal')} So there is no '{name}'.")

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(self._refusal)

    # As a base class, or as a constant such as `numpy.pi`.
    __mro_entries__ = __float__ = __index__ = __neg__ = __pow__ = __rpow__ = __call__
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __call__


def leave_out_names(module: str, *names: str) -> None:
    """Give a module that autopar does implement a `LeftOut` for each of these names."""
    vars(sys.modules[module]).update({name: LeftOut(f"{module}.{name}") for name in names})


def leave_out_module(name: str, *submodules: str) -> None:
    """Make every name in a module, and in the given submodules of it, a `LeftOut`."""

    def member(key: str) -> LeftOut:
        if key.startswith("__"):
            raise AttributeError(f"module '{name}' has no attribute '{key}'")
        return LeftOut(f"{name}.{key}")

    vars(sys.modules[name]).update(__getattr__=member, __path__=[], __left_out__=True)
    for key in submodules:
        add_left_out_submodule(f"{name}.{key}")


def add_left_out_submodule(path: str) -> None:
    parent, _, name = path.rpartition(".")
    module = sys.modules[path] = ModuleType(path)
    module.__spec__ = ModuleSpec(path, None, is_package=True)
    setattr(sys.modules[parent], name, module)
    leave_out_module(path)


def is_left_out(module: str) -> bool:
    return hasattr(sys.modules.get(module), "__left_out__")
