"""Gradients that users write: the `bprop` of a Cell or an op, and hooks."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from .. import context
from ..common.tensor import Tensor, wrap
from ..engine.capture.convert import convert
from ..engine.capture.state import read
from ..engine.capture.trees import leaves, with_leaves
from ..engine.ir.attribution import inside_cell
from ..engine.ir.builder import bind, current_builder, is_tracing
from ..engine.ir.graph import Value
from ..engine.ir.primitive import Cotangents
from ..engine.ir.primitives.markers import OwnGradient
from .gradients import fit_cotangents
from .primitive import Primitive

__all__ = ["HookBackward", "InsertGradientOf"]


def with_own_gradient(args: Sequence[Any], result: Any, bprop: Callable[..., Any]) -> Any:
    """`result`, whose gradient by `args` is now `bprop(*args, out, dout)` and nothing else."""
    if current_builder() is None:
        return result

    def rule(arguments: Sequence[Value], outputs: Sequence[Value], cotangents: Sequence[Value]) -> Cotangents:
        inputs = with_leaves(tuple(args), map(wrap, arguments))
        out, dout = (with_leaves(result, map(wrap, values)) for values in (outputs, cotangents))
        _check_parameters(bprop, len(inputs))
        with inside_cell("bprop"):
            found = convert(bprop)(*inputs, out, dout)
            found = tuple(found) if isinstance(found, tuple | list) else (found,)
            # Gradients for the arguments that aren't tensors may be left out.
            targets = inputs if len(found) >= len(inputs) else tuple(item for item in inputs if leaves(item))
            if context.get_context("check_bprop"):
                _check_types(targets, found)
            return fit_cotangents(targets, found, f"the result of {bprop.__qualname__}")

    operands = [read(leaf) for leaf in leaves((args, result))]
    return with_leaves(result, map(wrap, bind(OwnGradient(len(leaves(args)), rule), operands)))


def _check_types(inputs: Sequence[Any], gradients: Sequence[Any]) -> None:
    """Refuse what would otherwise be cast or broadcast."""
    for place, (given, gradient) in enumerate(zip(inputs, gradients, strict=False)):
        if isinstance(given, Tensor):
            what = (
                f"gradient {place} of 'bprop' should be like its input, {given.dtype} of shape {given.shape}"
            )
            if getattr(gradient, "dtype", None) is not given.dtype:
                raise TypeError(f"{what}, but got {getattr(gradient, 'dtype', gradient)!r}")
            if gradient.shape != given.shape:
                raise ValueError(f"{what}, but got shape {gradient.shape}")


def _check_parameters(bprop: Callable[..., Any], inputs: int) -> None:
    signature = inspect.signature(bprop)
    try:
        signature.bind(*range(inputs + 2))
    except TypeError:
        count = len(signature.parameters)
        if count < 2:
            message = (
                "The function 'bprop' of Primitive or Cell requires at least 2 params 'out' and 'dout', "
                f"but got only {count}."
            )
        else:
            message = (
                "The params of function 'bprop' of Primitive or Cell requires the forward inputs "
                "as well as the 'out' and 'dout'."
            )
        raise TypeError(f"{message} {bprop.__qualname__} should take {inputs + 2}.") from None


class InsertGradientOf(Primitive):
    """Passes a tensor on, and applies `f` to its gradient."""

    def __init__(self, f: Callable[..., Any]) -> None:
        self.f = f

    def compute(self, x: Any) -> Any:
        return with_own_gradient([x], x, lambda x, out, dout: (convert(self.f)(dout),))


class HookBackward(Primitive):
    """Passes its inputs on, and shows the tuple of their gradients to `hook_fn`, which may return others."""

    def __init__(self, hook_fn: Callable[..., Any], cell_id: str = "") -> None:
        if not callable(hook_fn):
            raise TypeError(f"For 'HookBackward', 'hook_fn' should be a function, but got {hook_fn!r}")
        self.hook_fn = hook_fn

    def compute(self, *inputs: Any) -> Any:
        refuse_in_graph("The Primitive 'HookBackward'")

        def bprop(inputs: Any, out: Any, dout: Any) -> tuple[Any]:
            replaced = self.hook_fn(dout)
            return (dout if replaced is None else replaced,)

        passed = with_own_gradient([inputs], inputs, bprop)
        return passed[0] if len(inputs) == 1 else passed


def refuse_in_graph(what: str) -> None:
    if is_tracing():
        raise RuntimeError(
            f"{what} is not supported in graph mode, which is only supported in pynative mode. "
            "To change a gradient in a graph, use ops.InsertGradientOf."
        )
