"""A Tensor's operators and methods, each of which is a function of `autopar.ops`."""

import functools
import importlib
from collections.abc import Callable
from typing import Any


@functools.cache
def _function(name: str) -> Callable[..., Any]:
    # Looked up late, because the functions are themselves written in terms of Tensor.
    return getattr(importlib.import_module("..ops.function", __package__), name)


def _method(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: _function(name)(self, *args, **kwargs)


def _swapped(name: str) -> Callable[..., Any]:
    return lambda self, other: _function(name)(other, self)


def _spread(name: str) -> Callable[..., Any]:
    """A method that takes its function's last argument, a tuple, spread out or as one."""

    def method(self: Any, *items: Any) -> Any:
        is_one = len(items) == 1 and isinstance(items[0], tuple | list)
        return _function(name)(self, items[0] if is_one else items)

    return method


class TensorMethods:
    __add__, __radd__ = _method("add"), _swapped("add")
    __sub__, __rsub__ = _method("sub"), _swapped("sub")
    __mul__, __rmul__ = _method("mul"), _swapped("mul")
    __truediv__, __rtruediv__ = _method("div"), _swapped("div")
    __floordiv__, __rfloordiv__ = _method("floor_div"), _swapped("floor_div")
    __mod__, __rmod__ = _method("floor_mod"), _swapped("floor_mod")
    __pow__, __rpow__ = _method("pow"), _swapped("pow")
    __matmul__, __rmatmul__ = _method("matmul"), _swapped("matmul")
    __and__, __rand__ = _method("bitwise_and"), _swapped("bitwise_and")
    __or__, __ror__ = _method("bitwise_or"), _swapped("bitwise_or")
    __xor__, __rxor__ = _method("bitwise_xor"), _swapped("bitwise_xor")
    __lt__, __le__ = _method("less"), _method("less_equal")
    __gt__, __ge__ = _method("greater"), _method("greater_equal")
    __neg__, __abs__, __invert__ = _method("neg"), _method("abs"), _method("bitwise_not")
    __getitem__ = _method("getitem")

    def __pos__(self) -> Any:
        return self

    def __eq__(self, other: object) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else _function("equal")(self, other)

    def __ne__(self, other: object) -> Any:
        return (
            NotImplemented if other is None or isinstance(other, str) else _function("not_equal")(self, other)
        )

    astype = to = _method("cast")
    reshape = view = _spread("reshape")
    transpose = permute = _spread("transpose")
    swapaxes = _method("swapaxes")
    sum, mean, max = _method("sum"), _method("mean"), _method("amax")
    argmax = _method("argmax")
    T = property(_method("transpose"))
