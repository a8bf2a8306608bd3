"""Gradient forms that MindSpore 2 changed."""

from collections.abc import Callable
from typing import Any

from .. import gradients

__all__ = ["vjp"]


def vjp(fn: Callable[..., Any], inputs: Any, v: Any) -> tuple[Any, tuple[Any, ...]]:
    """`fn`'s result, and the inputs' gradients when `v` is its cotangent."""
    result, pullback = gradients.vjp(fn, *(inputs if isinstance(inputs, tuple | list) else [inputs]))
    return result, pullback(v)
