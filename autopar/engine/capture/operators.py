"""The run-time support of rewritten code: Python's operators and builtins, for operands that may be traced."""

import contextvars
import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ..ir.attribution import attributed_to, new_call
from ..ir.primitives.elementwise import cast
from ..ir.primitives.indexing import CheckIndices
from ..ir.primitives.markers import StopGradient
from ..ir.primitives.shape import reshape
from ..ir.types import BOOL, INT64
from .catching import handling, trying
from .control import TensorRange, branch_on, for_, is_conditional, is_traced, not_, switch, truth, while_
from .convert import convert
from .errors import number_as_key, refusal
from .impure import impure_call
from .paths import DELIBERATE
from .printing import output_call
from .signatures import Identity
from .state import (
    Variable,
    as_number,
    current_scope,
    depend_on,
    is_number,
    peek,
    possible_aliases,
    read,
    traced_float_dtype,
)
from .trees import leaves

__all__ = [
    "and_",
    "branch_on",
    "callee",
    "deliberate",
    "for_",
    "handling",
    "in_",
    "is_",
    "item",
    "not_",
    "or_",
    "truth",
    "trying",
    "while_",
]

_MEMOIZED = type(functools.cache(len))


def and_(left: Any, right: Callable[[], Any]) -> Any:
    return branch_on(left, right, lambda: left)


def or_(left: Any, right: Callable[[], Any]) -> Any:
    return branch_on(left, lambda: left, right)


def in_(member: Any, container: Any) -> Any:
    if isinstance(container, Variable):
        return (container == member).any()
    if is_traced(member) and isinstance(container, list | tuple | range | set):
        return any(other is member for other in container) or _any(member == other for other in container)
    if isinstance(container, list | tuple) and any(map(is_traced, container)):
        return _any(other == member for other in container)
    return _as_key(member) in container


def is_(a: Any, b: Any) -> Any:
    for number, other in (a, b), (b, a):
        if isinstance(other, bool) and is_number(number) and is_traced(number) and peek(number).dtype == BOOL:
            return number if other else not_(number)
    if a is not b and isinstance(a, Variable) and isinstance(b, Variable):
        root = current_scope().root
        if any(y in {*x._may_be, *possible_aliases(x, root)} for x, y in ((a, b), (b, a))):
            raise refusal(
                "a condition on a tensor decides whether these are one tensor, which `is` can't follow. Use a flag.",
                runs_op_by_op=True,
            )
        root.compared.append((a, b))
    return a is b


def _as_key(key: Any) -> Any:
    if any(tensor._is_number for tensor in leaves(key)):
        raise number_as_key()
    return key


def item(container: Any, index: Any) -> Any:
    """`container[index]`. A traced index into a list, of Cells for instance, branches."""
    if isinstance(container, Mapping):
        return container[_as_key(index)]
    if isinstance(container, Variable) or not is_traced(index):
        return container[index]
    items = list(container)
    with attributed_to(new_call("index")) as origin:
        checked = CheckIndices(range(-len(items), len(items)), origin.blame)(
            reshape(cast(read(index), INT64), ())
        )
    return switch(index._like(checked) % len(items), items, lambda chosen: chosen)


def deliberate(error: Any) -> Any:
    """Mark the error of a `raise` statement: under a tensor condition, it is raised when the graph runs."""
    instance = error() if isinstance(error, type) else error
    setattr(instance, DELIBERATE, True)
    return instance


def callee(function: Any) -> Any:
    if isinstance(function, _MEMOIZED):
        return functools.partial(_call_memoized, function)
    return _BUILTINS.get(id(function)) or output_call(function) or impure_call(function) or convert(function)


def _call_memoized(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Call a function of `functools.cache`, whose result outlives the trace and so must have data."""
    if leaves((args, kwargs)):
        return convert(function.__wrapped__)(*args, **kwargs)
    call = functools.partial(function, *args, **kwargs)
    result = contextvars.Context().run(call)
    depend_on(Identity(call), lambda: Identity(call()))  # the cache may be cleared
    return result


def _range(*bounds: Any) -> range | TensorRange:
    if not any(map(is_traced, bounds)):
        return range(*bounds)
    scalars = [_number(int, bound) for bound in bounds]
    return TensorRange(0, scalars[0], 1) if len(scalars) == 1 else TensorRange(*[*scalars, 1][:3])


def _number(kind: type, *args: Any, **kwargs: Any) -> Any:
    if args and is_traced(args[0]):
        dtype = INT64 if kind is int else traced_float_dtype()
        return as_number(args[0], StopGradient()(reshape(cast(read(args[0]), dtype), ())))
    return kind(*args, **kwargs)


def _extreme(
    builtin: Callable[..., Any], beats: Callable[[Any, Any], Any], *args: Any, **options: Any
) -> Any:
    items = list(args[0] if len(args) == 1 else args)
    if options or not any(map(is_traced, items)):
        return builtin(items, **options)
    return functools.reduce(lambda best, new: branch_on(beats(new, best), lambda: new, lambda: best), items)


def _any(items: Iterable[Any]) -> Any:
    found = False
    for condition in map(truth, items):
        if condition is True:
            return True
        found = condition | found
    return found


def _isinstance(item: Any, kinds: Any) -> bool:
    if isinstance(item, Variable) and is_number(item):
        item = np.zeros((), peek(item).dtype).item()
    return isinstance(item, kinds)


def _next(*args: Any) -> Any:
    if is_conditional():
        raise refusal(
            "an iterator can't be advanced under a condition that depends on a tensor. Index a tensor."
        )
    return next(*args)


_BUILTINS: dict[int, Callable[..., Any]] = {
    id(all): lambda items: not_(_any(map(not_, items))),
    id(any): _any,
    id(bool): lambda item=False: truth(item) if is_traced(item) else bool(item),
    id(float): functools.partial(_number, float),
    id(int): functools.partial(_number, int),
    id(isinstance): _isinstance,
    id(map): lambda function, *iterables: map(callee(function), *iterables),
    id(max): functools.partial(_extreme, max, operator.gt),
    id(min): functools.partial(_extreme, min, operator.lt),
    id(next): _next,
    id(range): _range,
}
