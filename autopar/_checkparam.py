"""MindSpore's private checks of arguments, as far as layers in old scripts use them."""

from collections.abc import Iterable
from typing import Any

from .ops._settings import at_least, typed


class Validator:
    """Each check returns the value that it was given."""

    @staticmethod
    def check_value_type(name: str, value: Any, types: Any, owner: str | None = None) -> Any:
        types = tuple(types) if isinstance(types, Iterable) else (types,)
        if not isinstance(value, types) or (isinstance(value, bool) and bool not in types):
            raise _wrong_type(name, value, [each.__name__ for each in types], owner)
        return value

    @staticmethod
    def check_subclass(name: str, dtype: Any, dtypes: Any, owner: str | None = None) -> Any:
        dtypes = tuple(dtypes) if isinstance(dtypes, Iterable) else (dtypes,)
        if dtype not in dtypes:
            raise _wrong_type(name, dtype, map(str, dtypes), owner)
        return dtype

    @staticmethod
    def check_bool(value: Any, name: str = "value", owner: str | None = None) -> bool:
        return typed(name, value, bool)

    @staticmethod
    def check_positive_int(value: Any, name: str = "value", owner: str | None = None) -> int:
        return at_least(name, value)


def _wrong_type(name: str, value: Any, expected: Iterable[str], owner: str | None) -> TypeError:
    where = f"For '{owner}', " if owner else ""
    return TypeError(f"{where}'{name}' should be {' or '.join(expected)}, but got {value!r}")
