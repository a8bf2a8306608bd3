"""Gradient forms that MindSpore 2 changed or dropped."""

from collections.abc import Callable
from typing import Any

from .. import gradients

__all__ = ["grad", "grad_all"]

grad_all = gradients.GradOperation(get_all=True)


def grad(fn: Callable[..., Any], grad_position: Any = 0, *args: Any, **kwargs: Any) -> Callable[..., Any]:
    """`autopar.grad`, whose third argument may also be `sens_param`."""
    if args and isinstance(args[0], bool):
        args, kwargs = args[1:], {**kwargs, "sens_param": args[0]}
    return gradients.grad(fn, grad_position, *args, **kwargs)
