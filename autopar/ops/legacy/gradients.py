"""Gradient forms that MindSpore 2 changed or dropped."""

from collections.abc import Callable
from typing import Any

from .. import gradients

__all__ = ["grad", "grad_all", "vjp"]

grad_all = gradients.GradOperation(get_all=True)


def grad(fn: Callable[..., Any], grad_position: Any = 0, *args: Any, **kwargs: Any) -> Callable[..., Any]:
    """`autopar.grad`, whose third argument may also be `sens_param`."""
    if args and isinstance(args[0], bool):
        args, kwargs = args[1:], {**kwargs, "sens_param": args[0]}
    return gradients.grad(fn, grad_position, *args, **kwargs)


def vjp(fn: Callable[..., Any], inputs: Any, v: Any) -> tuple[Any, Any]:
    """`fn`'s result, and its input's gradient when `v` is its cotangent: for several inputs, a tuple."""
    result, pullback = gradients.vjp(fn, *gradients.tensors_of("vjp", "inputs", inputs))
    found = pullback(gradients.tensors_of("vjp", "v", v))
    return result, found[0] if len(found) == 1 else found
