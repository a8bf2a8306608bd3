"""The rewrite of a function's source that lets capture see its control flow.

Each body becomes a closure that shares the function's variables, and each statement a call into `operators`
that runs those closures: once if the condition is Python's, and once for each path if it is a tensor's.

    if x > 0:                 def _ap_then(): nonlocal y; y = x
        y = x           →     def _ap_else(): nonlocal y; y = -x
    else:                     _ap.branch_on(x > 0, _ap_then, _ap_else, _ap_frame)
        y = -x

A jump sets flags, and what it would have skipped runs only if they are unset. Functions defined inside are
left alone, to be rewritten when they are called.
"""

import ast
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from .source import Function

OPERATORS = "_ap"
RETURNED, RESULT = "_ap_returned", "_ap_result"

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_JUMPS = (ast.Return, ast.Break, ast.Continue)


def is_flag(name: str) -> bool:
    return name.startswith("_ap_") and name != RESULT


def rewrite(function: Function) -> ast.FunctionDef:
    """A function with the same parameters and line numbers, less its decorators, defaults and annotations."""
    body = function.body
    if isinstance(body, ast.expr):
        body = _code(body, "return X", X=body)
    arguments = function.args
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    parameters = [node for node in ast.walk(arguments) if isinstance(node, ast.arg)]
    for parameter in parameters:
        parameter.annotation = None
    positional = [*arguments.posonlyargs, *arguments.args]
    statements = _Statements(body, [parameter.arg for parameter in parameters])
    expressions = _Expressions(positional[0].arg if positional else None)
    (result,) = _code(function, "def _ap_function(): pass")
    assert isinstance(result, ast.FunctionDef)
    result.args, result.body = arguments, statements.function_body([expressions.visit(node) for node in body])
    return ast.fix_missing_locations(result)


def _code(at: ast.AST, template: str, **holes: Any) -> list[Any]:
    """Statements from a template, on the line of `at`. A hole is a name that stands for a node or a block."""

    class Fill(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> Any:
            return holes.get(node.id, node)

        def visit_Expr(self, node: ast.Expr) -> Any:
            block = holes.get(getattr(node.value, "id", ""))
            return block if isinstance(block, list) else self.generic_visit(node)

    tree = ast.parse(template)
    for node in ast.walk(tree):
        if hasattr(node, "lineno"):
            node.lineno = node.end_lineno = at.lineno  # type: ignore[attr-defined]
            node.col_offset = node.end_col_offset = 0  # type: ignore[attr-defined]
    return Fill().visit(tree).body


def _expression(at: ast.AST, template: str, **holes: Any) -> ast.expr:
    return ast.copy_location(_code(at, template, **holes)[0].value, at)


def _within(nodes: Sequence[ast.AST], *closed: type) -> Iterator[ast.AST]:
    """The nodes and all below them, but not the insides of other scopes or of the `closed` kinds."""
    for node in nodes:
        yield node
        if not isinstance(node, (*_SCOPES, *closed)):
            yield from _within(list(ast.iter_child_nodes(node)), *closed)


class _Expressions(ast.NodeTransformer):
    """Rewrites the expressions that Python would decide by a truth value, and calls, to convert the callee."""

    def __init__(self, first_parameter: str | None) -> None:
        self.first_parameter = first_parameter

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, _SCOPES):
            return node
        # `:=` would bind in the lambda that defers it.
        defers = isinstance(node, ast.BoolOp | ast.IfExp) or len(getattr(node, "ops", ())) > 1
        if defers and any(isinstance(part, ast.NamedExpr) for part in _within([node])):
            return self.generic_visit(node)
        if isinstance(node, ast.If | ast.While | ast.IfExp | ast.Assert):
            node.test = self._as_condition(node.test)
        return super().visit(node)

    def _as_condition(self, test: ast.expr) -> ast.expr:
        """Only the truth of a condition's parts matters, so they needn't be of one type."""
        if isinstance(test, ast.BoolOp):
            test.values = [
                _expression(part, "_ap.truth(X)", X=self._as_condition(part)) for part in test.values
            ]
        return test

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        operator = "and_" if isinstance(node.op, ast.And) else "or_"
        *lefts, result = map(self.visit, node.values)
        for left in reversed(lefts):
            result = _expression(node, f"_ap.{operator}(A, lambda: B)", A=left, B=result)
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return _expression(node, "_ap.not_(X)", X=self.visit(self._as_condition(node.operand)))
        return self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        self.generic_visit(node)
        return _expression(
            node, "_ap.branch_on(C, lambda: A, lambda: B)", C=node.test, A=node.body, B=node.orelse
        )

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        return self._chain(node, node.left, node.ops, node.comparators)

    def _chain(self, at: ast.expr, left: ast.expr, ops: list[ast.cmpop], rights: list[ast.expr]) -> ast.expr:
        if len(ops) > 1:
            a, b = ast.Name("_ap_left", ast.Load()), ast.Name("_ap_right", ast.Load())
            first, rest = self._chain(at, a, ops[:1], [b]), self._chain(at, b, ops[1:], rights[1:])
            template = "(lambda _ap_left, _ap_right: _ap.and_(FIRST, lambda: REST))(A, B)"
            return _expression(at, template, FIRST=first, REST=rest, A=left, B=rights[0])
        if isinstance(ops[0], ast.In | ast.NotIn):
            found = _expression(at, "_ap.in_(A, B)", A=left, B=rights[0])
            return found if isinstance(ops[0], ast.In) else _expression(at, "_ap.not_(X)", X=found)
        if isinstance(ops[0], ast.Is | ast.IsNot) and getattr(rights[0], "value", 0) is not None:
            found = _expression(at, "_ap.is_(A, B)", A=left, B=rights[0])
            return found if isinstance(ops[0], ast.Is) else _expression(at, "_ap.not_(X)", X=found)
        return ast.copy_location(ast.Compare(left, ops, rights), at)

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load) or isinstance(node.slice, ast.Slice | ast.Tuple | ast.Constant):
            return node
        return _expression(node, "_ap.item(A, I)", A=node.value, I=node.slice)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if getattr(node.func, "id", None) == "super" and not node.args and self.first_parameter:
            return _expression(node, f"super(__class__, {self.first_parameter})")  # a closure has no `self`
        if getattr(getattr(node.func, "value", None), "id", None) != OPERATORS:
            node.func = _expression(node.func, "_ap.callee(F)", F=node.func)
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        template = f"if __debug__ and not C: raise AssertionError({'M' if node.msg else ''})"
        return self.visit(_code(node, template, C=node.test, M=node.msg)[0])

    def visit_Raise(self, node: ast.Raise) -> ast.stmt:
        self.generic_visit(node)
        node.exc = node.exc and _expression(node, "_ap.deliberate(E)", E=node.exc)
        return node


@dataclass(frozen=True)
class _LoopFlags:
    skip: str
    """The flag that skips the rest of this iteration."""
    stop: str
    """The flag that ends the loop."""


class _Statements:
    def __init__(self, body: list[ast.stmt], parameters: list[str]) -> None:
        nodes = list(_within(body, ast.comprehension))
        self.declarations = [node for node in nodes if isinstance(node, ast.Global | ast.Nonlocal)]
        declared = {name for node in self.declarations for name in node.names}
        loops = range(sum(isinstance(node, ast.For | ast.While) for node in nodes))
        flags = [_LoopFlags(f"_ap_skip{number}", f"_ap_stop{number}") for number in loops]
        own = {*parameters, *filter(None, map(_name_bound, nodes))} - declared
        self.names = [
            *sorted(own),
            RETURNED,
            RESULT,
            *(name for pair in flags for name in (pair.skip, pair.stop)),
        ]
        self.unused_flags = iter(flags)
        self.loops: list[_LoopFlags] = []

    def function_body(self, body: list[ast.stmt]) -> list[ast.stmt]:
        template = f"""
DECLARATIONS
if False: {" = ".join(self.names)} = None  # makes them locals, for the closures to share
{RETURNED} = False
_ap_frame = lambda: ({", ".join(self.names)})
BODY"""
        ending = ast.Return(None, lineno=body[-1].end_lineno or 0, col_offset=0)
        start = _code(body[0], template, DECLARATIONS=self.declarations, BODY=self.block([*body, ending]))
        return [*start, *_code(ending, f"return {RESULT}")]

    def block(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        for index, statement in enumerate(statements):
            rest = statements[index + 1 :]
            if isinstance(statement, _JUMPS) or not rest:
                return [*result, *self.statement(statement)]
            if isinstance(statement, ast.If) and isinstance(statement.body[-1], _JUMPS):
                statement.orelse += rest  # a plain `else` needs no flag
                return [*result, *self.statement(statement)]
            may_jump = _may_jump(statement)
            result += self.statement(statement)
            if may_jump:
                return [*result, *self.unless(self.skip_flag, rest)]
        return result

    @property
    def skip_flag(self) -> str:
        return self.loops[-1].skip if self.loops else RETURNED

    def unless(self, flag: str, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        if not statements:
            return []
        # Setting the flag again tells capture its value on that path.
        return self.statement(
            _code(statements[0], f"if {flag}: {flag} = True\nelse: REST", REST=list(statements))[0]
        )

    def closure(self, at: ast.AST, signature: str, body: list[ast.stmt]) -> list[ast.stmt]:
        template = f"def {signature}:\n DECLARATIONS\n nonlocal {', '.join(self.names)}\n BODY"
        return _code(at, template, DECLARATIONS=self.declarations, BODY=body)

    def statement(self, node: ast.stmt) -> list[ast.stmt]:
        match node:
            case ast.If(test, body, orelse):
                return [
                    *self.closure(node, "_ap_then()", self.block(body)),
                    *self.closure(node, "_ap_else()", self.block(orelse)),
                    *_code(node, "_ap.branch_on(C, _ap_then, _ap_else, _ap_frame)", C=test),
                ]
            case ast.While() | ast.For():
                return self.loop(node)
            case ast.Return(value):
                return [
                    *_code(node, f"{RESULT} = X", X=value or ast.Constant(None)),
                    *self.leave_function(node),
                ]
            case ast.Break():
                return _code(node, f"{self.loops[-1].skip} = {self.loops[-1].stop} = True")
            case ast.Continue():
                return _code(node, f"{self.loops[-1].skip} = True")
            case ast.AnnAssign(target, _, value):  # a shared name can't be annotated
                return _code(node, "T = X", T=target, X=value) if value else _code(node, "pass")
            case ast.Global() | ast.Nonlocal():
                return _code(node, "pass")
            case ast.With() | ast.Try() | ast.Match():
                parts: list[Any] = [node, *getattr(node, "handlers", []), *getattr(node, "cases", [])]
                if isinstance(node, ast.Try):
                    ending = [each for each in node.handlers if not isinstance(each.body[-1], ast.Raise)]
                    jumps = any(map(_may_jump, node.body))
                    node.orelse = (
                        self.unless(self.skip_flag, node.orelse) if jumps else self.block(node.orelse)
                    )
                    node.finalbody = self.block(node.finalbody)
                for part in parts[isinstance(node, ast.Match) :]:
                    part.body = self.block(part.body)
                if isinstance(node, ast.Try):
                    _watch_handlers(node, ending)
        return [node]

    def leave_function(self, at: ast.AST) -> list[ast.stmt]:
        flags = [RETURNED, *(name for loop in self.loops for name in (loop.skip, loop.stop))]
        return _code(at, f"{' = '.join(flags)} = True")

    def loop(self, node: ast.While | ast.For) -> list[ast.stmt]:
        flags = next(self.unused_flags)
        breaks = any(isinstance(part, ast.Break) for part in _jumps(node.body))
        may_jump = any(map(_may_jump, node.body))
        self.loops.append(flags)
        body = [*_code(node, f"{flags.skip} = False"), *self.block(node.body)]
        self.loops.pop()
        result = _code(node, f"{flags.stop} = False")
        if isinstance(node, ast.For):
            result += self.closure(
                node, "_ap_body(_ap_item)", [*_code(node, "T = _ap_item", T=node.target), *body]
            )
            call = f"_ap.for_(ITEMS, _ap_body, lambda: {flags.stop}, _ap_frame, {may_jump})"
            result += _code(node, call, ITEMS=node.iter)
        else:
            result += self.closure(node, "_ap_body()", body)
            result += self.closure(node, "_ap_test()", _code(node, "return C", C=node.test))
            result += _code(node, f"_ap.while_(_ap_test, _ap_body, lambda: {flags.stop}, _ap_frame)")
            if isinstance(node.test, ast.Constant) and node.test.value and not breaks:
                return result + self.leave_function(node)  # nothing but a `return` gets out of it
        return result + self.unless(flags.stop, node.orelse)


def _watch_handlers(node: ast.Try, ending: Sequence[ast.ExceptHandler]) -> None:
    """`ending` are the handlers that end an error, and don't raise another."""
    kinds = ast.Tuple([each.type or ast.Name("Exception", ast.Load()) for each in ending], ast.Load())
    node.body = _code(node, "with _ap.trying(lambda: KINDS): BODY", KINDS=kinds, BODY=node.body)
    for handler in node.handlers:
        handler.body[:0] = _code(handler, "_ap.handling()")


def _jumps(statements: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """The jumps that leave the statements."""
    for node in _within(statements, ast.For, ast.While):
        if isinstance(node, _JUMPS):
            yield node
        elif isinstance(node, ast.For | ast.While):
            returns = (jump for jump in _jumps(node.body) if isinstance(jump, ast.Return))
            yield from itertools.chain(returns, _jumps(node.orelse))


def _may_jump(statement: ast.stmt) -> bool:
    return any(_jumps([statement]))


def _name_bound(node: ast.AST) -> str | None:
    match node:
        case ast.Name(name, ast.Store() | ast.Del()):
            return name
        case ast.alias(name, alias):
            return alias or name.partition(".")[0]
        case ast.MatchMapping(rest=name):
            return name
    name = getattr(node, "name", None)  # a `type` statement's is a Name, which is visited in turn
    return (
        name
        if isinstance(name, str) and not type(node).__name__.startswith(("TypeVar", "ParamSpec"))
        else None
    )
