"""Finding a function's syntax tree, and telling the user's code from libraries."""

import ast
import copy
import dis
import functools
import linecache
import sysconfig
from collections.abc import Iterator
from pathlib import PurePath
from types import CodeType

from ..ir.origin import is_library_file

Function = ast.FunctionDef | ast.Lambda


@functools.cache
def is_users_file(path: str) -> bool:
    """Whether code from this file might branch on a tensor. An installed package of models might."""
    parts = PurePath(path).parts
    if "site-packages" in parts:
        return not is_library_file(path) and parts[parts.index("site-packages") + 1] not in ("numpy", "scipy")
    return not (is_library_file(path) or path.startswith((sysconfig.get_path("stdlib"), "<frozen")))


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
