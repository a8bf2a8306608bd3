"""The class of an op that has no settings."""

from collections.abc import Callable
from typing import Any

from .primitive import Primitive


def class_for(name: str, function: Callable[..., Any]) -> type[Primitive]:
    members = {"compute": staticmethod(function), "__doc__": function.__doc__, "__module__": __package__}
    return type(name, (Primitive,), members)
