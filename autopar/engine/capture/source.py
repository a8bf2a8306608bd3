"""Finding a function's syntax tree, and telling the user's code from libraries."""

import ast
import copy
import dis
import functools
import linecache
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ..ir.origin import is_library_file

Function = ast.FunctionDef | ast.Lambda

_HEAP_TYPE = 1 << 9


@functools.cache
def is_users_file(path: str) -> bool:
    """Whether code from this file might branch on a tensor. An installed package of models might."""
    parts = PurePath(path).parts
    if "site-packages" in parts:
        return not is_library_file(path) and parts[parts.index("site-packages") + 1] not in ("numpy", "scipy")
    return not (is_library_file(path) or path.startswith((sysconfig.get_path("stdlib"), "<frozen")))


def is_users_code(file: str, space: dict[str, Any]) -> bool:
    """Whether the state of a module with these globals is the user's: if it is installed, when it uses autopar."""
    if "site-packages" not in file or not is_users_file(file):
        return is_users_file(file)
    homes = (
        item.__name__ if isinstance(item, ModuleType) else module_of(item)
        for item in list(space.values())
        if issubclass(type(item), ModuleType | type | FunctionType)
    )
    return any(home.partition(".")[0] == __name__.partition(".")[0] for home in homes)


@functools.lru_cache(maxsize=1024)
def is_users_module(name: str) -> bool:
    space = getattr(sys.modules.get(name), "__dict__", {})
    file = space.get("__file__") or ""
    return (bool(file) or name not in sys.builtin_module_names) and is_users_code(file, space)


def is_users_class(kind: type) -> bool:
    module = module_of(kind)
    if module in ("builtins", "types", "abc"):  # as a class claims that `exec` or a factory made
        return bool(kind.__flags__ & _HEAP_TYPE) and kind.__name__ not in vars(sys.modules[module])
    return is_users_module(module)


def module_of(definition: Any) -> str:
    return str(getattr(definition, "__module__", "builtins"))


def definition(code: CodeType) -> tuple[Function, str | None] | None:
    """A copy of the function's definition, and the name of the class around it. None if it has no source."""
    candidates = _definitions("".join(linecache.getlines(code.co_filename))).get(code.co_firstlineno, [])
    matching = [(node, owner) for node, owner in candidates if _defines(node, code)]
    return copy.deepcopy(matching[-1]) if matching else None  # of nested lambdas, the innermost


@functools.lru_cache(maxsize=64)
def _definitions(text: str) -> dict[int, list[tuple[Function, str | None]]]:
    """A file's functions by their first lines, outer ones first."""
    found: dict[int, list[tuple[Function, str | None]]] = {}
    # A notebook's cell may be no valid Python; its functions are then traced as they are.
    try:
        pending: list[tuple[ast.AST, str | None]] = [(ast.parse(text), None)]
    except SyntaxError:
        return found
    while pending:
        node, owner = pending.pop()
        if isinstance(node, Function):
            first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
            found.setdefault(first, []).append((node, owner))
        inner = node.name if isinstance(node, ast.ClassDef) else owner
        pending += [(child, inner) for child in ast.iter_child_nodes(node)]
    return found


def _defines(node: Function, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        return node.name == code.co_name
    start, end = (node.body.lineno, node.body.col_offset), (node.body.end_lineno, node.body.end_col_offset)
    spans = list(_spans(code))
    return code.co_name == "<lambda>" and bool(spans) and all(start <= a and b <= end for a, b in spans)


def _spans(code: CodeType) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """Where in the file each instruction that does the function's work comes from."""
    for instruction in dis.get_instructions(code):
        line, end_line, column, end_column = instruction.positions or (None,) * 4
        if line and end_line and column is not None and end_column and instruction.opname != "RETURN_VALUE":
            yield (line, column), (end_line, end_column)
