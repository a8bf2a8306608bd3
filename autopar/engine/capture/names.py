"""The names that a function's bytecode mentions, which bound the Python state that it can read or write."""

import dis
import functools
import re
from collections.abc import Iterator
from types import CodeType, DynamicClassAttribute, FunctionType
from typing import Any, NamedTuple

from .locations import codes_in

_BY_NAME = frozenset({"getattr", "hasattr", "setattr", "delattr"})
_REFLECTION = frozenset(
    {"vars", "dir", "globals", "eval", "exec", "__dict__", "__getattribute__", "attrgetter", "methodcaller"}
    | {"asdict", "astuple", "deepcopy"}
)
_LITERAL_NAME = re.compile(r"LOAD_\w+ (LOAD_ATTR )*(LOAD_CONST )(LOAD_\w+ )?(PRE)?CALL ")
"""What follows `getattr` if the attribute's name is a literal."""
_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")

WHOLE = object()


class Names(NamedTuple):
    read: frozenset[str]
    """The attributes that it reads."""
    written: frozenset[str]
    globals: frozenset[str]
    imports: frozenset[str]
    reflects: bool
    """Whether it computes the names of attributes, and so may use any."""
    subscripts: frozenset[tuple[str, Any]]
    """For each load of an attribute or outer variable: its name, and the literal that indexes it at once, or WHOLE."""


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    steps = [
        step
        for inner in codes_in(code)
        for step in dis.get_instructions(inner)
        if step.opname != "EXTENDED_ARG"
    ]

    def operands(*operations: str) -> frozenset[str]:
        return frozenset(step.argval for step in steps if step.opname in operations)

    read = operands(*_LOADS)
    used = operands("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")
    reflects = not _REFLECTION.isdisjoint(read | used)
    if not read.isdisjoint(("format", "format_map")):
        texts = (
            step.argval for step in steps if step.opname == "LOAD_CONST" and isinstance(step.argval, str)
        )
        fields = (field for text in texts for field in re.findall(r"\{([^{}:!]*)", text))
        read |= {name for field in fields for name in re.findall(r"\.(\w+)", field)}
    subscripts = set()
    for place, step in enumerate(steps):
        if step.opname in (*_LOADS, "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"):
            is_indexed = [each.opname for each in steps[place + 1 : place + 3]] == [
                "LOAD_CONST",
                "BINARY_SUBSCR",
            ]
            subscripts.add((step.argval, steps[place + 1].argval if is_indexed else WHOLE))
        if step.opname == "LOAD_GLOBAL" and step.argval in _BY_NAME:
            following = steps[place + 1 : place + 12]
            if found := _LITERAL_NAME.match("".join(f"{each.opname} " for each in following)):
                name = following[found.string.count(" ", 0, found.start(2))].argval
                read |= {name}
                subscripts.add((name, WHOLE))
            else:
                reflects = True
        reflects |= step.opname == "MATCH_CLASS"
    written = operands("STORE_ATTR", "DELETE_ATTR")
    return Names(read, written, used, operands("IMPORT_NAME"), reflects, frozenset(subscripts))


@functools.lru_cache(maxsize=1024)
def names_in_methods(kind: type) -> frozenset[str]:
    """The attributes that a class's own methods may read of an instance that exists, also through a string."""
    codes = [function.__code__ for name, function in _methods(kind) if name not in ("__init__", "__new__")]
    strings = {item for code in codes for item in code.co_consts if isinstance(item, str)}
    return frozenset(filter(str.isidentifier, strings)).union(*(names_in(code).read for code in codes))


def _methods(kind: type) -> Iterator[tuple[str, FunctionType]]:
    for name, member in vars(kind).items():
        function = member.fget if isinstance(member, property | DynamicClassAttribute) else member
        while isinstance(function, FunctionType):
            yield name, function
            function = getattr(function, "__wrapped__", None)
