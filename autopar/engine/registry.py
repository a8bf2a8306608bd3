"""The registry: the only module that imports a back end, and only when it is asked for by name."""

import importlib
from typing import Any


def load(backend: str, module: str) -> Any:
    """A module of a back end. So the planner can use the CPU's kernel model, and only a GPU job loads PyTorch."""
    return importlib.import_module(f"{__package__}.backend.{backend}.{module}")
