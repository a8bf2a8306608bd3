"""MindSpore's private checks of arguments, as far as scripts use them. Each returns the value that it was given."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from .ops._settings import at_least, typed


def check_value_type(arg_name: str, arg_value: Any, valid_types: Any, prim_name: str | None = None) -> Any:
    types = tuple(valid_types) if isinstance(valid_types, Iterable) else (valid_types,)
    if not isinstance(arg_value, types) or (isinstance(arg_value, bool) and bool not in types):
        where, expected = (
            f"For '{prim_name}', " if prim_name else "",
            " or ".join(each.__name__ for each in types),
        )
        raise TypeError(f"{where}'{arg_name}' should be {expected}, but got {arg_value!r}")
    return arg_value


def check_bool(arg_value: Any, arg_name: str | None = None, prim_name: str | None = None) -> bool:
    return typed(arg_name or "value", arg_value, bool)


def check_positive_int(arg_value: Any, arg_name: str | None = None, prim_name: str | None = None) -> int:
    return at_least(arg_name or "value", arg_value)


def args_type_check(
    *type_args: Any, **type_kwargs: Any
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorates a function, to check the types of those arguments that aren't None."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(function)
        types = dict(zip(signature.parameters, type_args, strict=False)) | type_kwargs

        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            for name, value in (signature.bind(*args, **kwargs).arguments | kwargs).items():
                if name in types and value is not None:
                    check_value_type(name, value, types[name], function.__name__)
            return function(*args, **kwargs)

        return checked

    return decorate
