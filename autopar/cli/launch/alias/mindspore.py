"""Importing this makes `mindspore`, and every module below it, an alias of autopar's.

`autopar run --as-mindspore` puts this folder first on PYTHONPATH, so that the name also holds in the
processes that a script starts.
"""

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from autopar import _namespace


def _real(alias: str) -> str:
    return "autopar" + alias.removeprefix("mindspore")


def _load(alias: str) -> None:
    importlib.import_module(_real(alias))
    # All at once: importing an alias sets its package's attribute, which may by now be a function of that name.
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "autopar":
            sys.modules["mindspore" + name.removeprefix("autopar")] = module


class _Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not name.startswith("mindspore."):
            return None
        real = _real(name)
        if not importlib.util.find_spec(real):
            if not _namespace.is_left_out(real.rpartition(".")[0]):
                raise ModuleNotFoundError(_namespace.missing_name_message(real), name=name)
            _namespace.add_left_out_submodule(real)
        return ModuleSpec(name, self)

    def exec_module(self, module: ModuleType) -> None:
        _load(module.__name__)


sys.meta_path.insert(0, _Aliases())
_load("mindspore")
# Scripts choose their code by MindSpore's version.
vars(sys.modules["mindspore"])["__version__"] = "2.10.0"
