"""Joining a variable's values at a control-flow merge, as a phi node does in SSA form.

`merge` gives a template: what the two values have in common, with a Slot where they differ. The Slots become the
results of a Branch, or the loop-carried values of a Loop.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..ir.graph import Value, constant
from ..ir.primitives.elementwise import cast, minimum
from ..ir.primitives.indexing import Gather
from ..ir.primitives.shape import full, reshape
from ..ir.types import BOOL, INT64, TensorType, is_float
from .convert import convert
from .locations import UNBOUND
from .signatures import Identity
from .state import (
    Variable,
    current_scope,
    is_number,
    note_aliases,
    number_dtype,
    peek,
    read,
    traced_float_dtype,
)
from .trees import children, map_leaves, rebuild

UNUSED: Any = object()
"""The value of a variable that is dead on this path."""

_NUMBERS = (bool, int, float, np.bool_, np.number)
_INDEX = TensorType((), INT64)


@dataclass(frozen=True)
class Slot:
    type: TensorType
    is_number: bool = False
    options: tuple[Any, ...] = ()
    """For a choice of callables: the candidates, of which the Slot holds the index."""
    may_be: tuple[Identity, ...] = ()
    """The Parameters that the variable aliases on some path. It stays a reference, so the Slot also holds which."""
    origins: tuple[Variable, ...] = field(default=(), compare=False)
    """The other tensors whose memory it shares on some path. It holds a copy."""

    @property
    def types(self) -> tuple[TensorType, ...]:
        return (self.type, *[_INDEX] * (bool(self.may_be) + self.has_candidate))

    @property
    def has_candidate(self) -> bool:
        """Whether it also holds its tensor's `_candidate`."""
        return not (self.is_number or self.options) and current_scope().root.candidates is not None

    def holding(self, values: Iterator[Value], example: Variable) -> Any:
        tensor = example._like(next(values))
        tensor._is_number = self.is_number
        note_aliases(tensor, self.origins)
        if self.may_be:
            tensor._may_be, tensor._which = tuple(key.target for key in self.may_be), next(values)
        if self.has_candidate:
            tensor._candidate = next(values)
        return Chosen(tensor, self.options) if self.options else tensor


@dataclass(frozen=True, eq=False)
class Chosen:
    """One of several functions or Cells, selected by a tensor. Using it records a Branch."""

    _index: Variable
    _options: tuple[Any, ...]

    def _use(self, action: Callable[[Any], Any]) -> Any:
        from .control import switch  # imported late: it joins the options' results

        return switch(self._index, self._options, action)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._use(lambda option: convert(option)(*args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._use(lambda option: getattr(option, name))


def _options(function: Any) -> tuple[Any, ...]:
    return function._options if isinstance(function, Chosen) else (function,)


def _parameters(*items: Any) -> tuple[Identity, ...]:
    """The Parameters that the items are, or may be."""
    found: list[Identity] = []
    for item in items:
        if isinstance(item, Slot):
            found += item.may_be
        elif isinstance(item, Variable):
            found += map(Identity, [item] if item._persistent else item._may_be)
    return tuple(dict.fromkeys(found))


def _origins(*items: Any) -> tuple[Variable, ...]:
    found: list[Variable] = []
    for item in items:
        if isinstance(item, Slot):
            found += item.origins
        elif isinstance(item, Variable) and not (item._persistent or item._is_number):
            found += [item] if item._base is None else [item._base, *item._base._may_be]
    return tuple(found)


class JoinError(Exception):
    pass


def merge(a: Any, b: Any, may_choose: bool = False) -> Any:
    """A template that both values fit. With `may_choose`, they may be different callables."""
    if a is b:
        return a
    if a is UNUSED or b is UNUSED:
        present = map_leaves(
            lambda leaf: Slot(peek(leaf._index).type, options=leaf._options), b if a is UNUSED else a, Chosen
        )
        return map_leaves(
            lambda leaf: (
                leaf
                if leaf._persistent
                else Slot(peek(leaf).type, leaf._is_number, may_be=_parameters(leaf), origins=_origins(leaf))
            ),
            present,
        )
    if isinstance(a, (*_NUMBERS, str, range, slice)) and type(a) is type(b) and a == b:
        return a
    if all(isinstance(item, (Slot, Value, Variable, *_NUMBERS)) for item in (a, b)):
        are_numbers = _is_number(a) and _is_number(b)
        return Slot(_common_type(a, b), are_numbers, may_be=_parameters(a, b), origins=_origins(a, b))
    items, others = children(a), children(b)
    if items is not None and others is not None and _structure(a) == _structure(b):
        return rebuild(a, [merge(item, other, may_choose) for item, other in zip(items, others, strict=True)])
    if may_choose and callable(a) and callable(b):
        return Slot(_INDEX, options=tuple(dict.fromkeys((*_options(a), *_options(b)))))
    raise _conflict(a, b)


def extract(template: Any, content: Any) -> Iterator[Value]:
    """What goes in each Slot on the path where the variable holds `content`."""
    if isinstance(template, Slot) and template.options and content is not UNUSED:
        places = constant([template.options.index(option) for option in _options(content)], INT64)
        yield Gather()(places, read(content._index) if isinstance(content, Chosen) else constant(0, INT64))
    elif isinstance(template, Slot):
        value = read(content) if isinstance(content, Variable) else content
        if isinstance(value, Value):
            yield reshape(cast(value, template.type.dtype), template.type.shape)
        else:
            yield full(template.type, 0 if value is UNUSED else value)
        if template.may_be:
            numbers = [0, *(template.may_be.index(key) + 1 for key in _parameters(content))]
            is_open = isinstance(content, Variable) and content._may_be
            yield (
                Gather()(constant(numbers, INT64), content._which)
                if is_open
                else constant(numbers[-1], INT64)
            )
        if template.has_candidate:
            yield _candidate(content)
    elif template is not content and (parts := children(template)) is not None:
        items = [UNUSED] * len(template) if content is UNUSED else children(content) or ()
        for part, item in zip(parts, items, strict=True):
            yield from extract(part, item)


def _candidate(content: Any) -> Value:
    """The tensor's number among the candidates, from 1, or 0 for one that a path computed.

    A view that can't be taken again after the run has its base's number, negated.
    """
    if not isinstance(content, Variable):
        return constant(0, INT64)
    root, base = current_scope().root, content._base
    owner = content if base is None else base
    is_lost = "_strides" in content._traits()  # what a path gives is contiguous
    is_lost |= base is not None and (base._candidate is not None or bool(content._viewer()[1]))
    if owner._candidate is not None:
        number = owner._candidate
    elif root.made(owner) and owner._home is not root:
        return constant(0, INT64)
    else:
        assert root.candidates is not None
        root.candidates.append(owner if is_lost else content)
        number = constant(len(root.candidates), INT64)
    return minimum(number, -number) if is_lost else number


def fits(template: Any, merged: Any) -> bool:
    """Whether merging added nothing to a template."""
    parts, others = children(template), children(merged)
    if parts is None or others is None:
        return template is merged or (isinstance(template, Slot) and template == merged)
    return all(fits(part, other) for part, other in zip(parts, others, strict=True))


def _structure(container: Any) -> Any:
    return list(container) if isinstance(container, dict) else (isinstance(container, tuple), len(container))


def _is_number(item: Any) -> bool:
    return item.is_number if isinstance(item, Slot) else is_number(item)


def _type(item: Any) -> TensorType:
    if isinstance(item, Variable):
        return peek(item).type
    if isinstance(item, Slot | Value):
        return item.type
    if type(item) is float:
        return TensorType((), traced_float_dtype())
    return TensorType((), item.dtype if isinstance(item, np.generic) else number_dtype(item))


def _common_type(a: Any, b: Any) -> TensorType:
    def rank(item: Any) -> tuple[int, bool, int]:
        dtype = _type(item).dtype
        return 2 if is_float(dtype) else dtype != BOOL, not _is_number(item), dtype.itemsize

    # Shapes () and (1,) are interchangeable, and the number 0 starts a sum of any shape.
    shaped = [_type(item) for item in (a, b) if not (isinstance(item, _NUMBERS) and item == 0)] or [_type(a)]
    if shaped[0].shape != shaped[-1].shape and any(type.size != 1 for type in shaped):
        raise _conflict(a, b)
    return TensorType(max((type.shape for type in shaped), key=len), _type(max(a, b, key=rank)).dtype)


def _conflict(a: Any, b: Any) -> JoinError:
    if callable(a) and callable(b):
        return JoinError("a function that differs between iterations (index a list of them instead)")
    return JoinError(f"{_describe(a)} on one path and {_describe(b)} on another")


def _describe(item: Any) -> str:
    if isinstance(item, Slot | Value | Variable):
        return f"a tensor of shape {_type(item).shape}"
    if children(item) is not None:
        return f"a {type(item).__name__} of {len(item)}"
    is_plain = item is UNBOUND or isinstance(item, (*_NUMBERS, str, type(None)))
    return repr(item) if is_plain else f"a {type(item).__name__}"
