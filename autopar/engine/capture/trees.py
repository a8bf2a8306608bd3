"""Pytrees: tensors nested in tuples, lists and dicts, as arguments and results are."""

import copy
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .state import Variable


def rebuild(container: Any, items: Iterable[Any]) -> Any:
    """A tuple, list or dict like `container`, with other items."""
    if type(container) is dict:
        return dict(zip(container, items, strict=True))
    if isinstance(container, dict):
        rebuilt = copy.copy(container)
        for key, item in zip(container, items, strict=True):
            rebuilt[key] = item
        return rebuilt
    if hasattr(container, "_fields"):
        return type(container)(*items)
    return tuple(items) if isinstance(container, tuple) else list(items)


def children(tree: Any) -> Iterable[Any] | None:
    """A container's items, or None for a leaf."""
    if isinstance(tree, tuple | list):
        return tree
    return tree.values() if isinstance(tree, dict) else None


def map_leaves(function: Callable[[Any], Any], tree: Any, kind: type = Variable) -> Any:
    """A copy of `tree` with `function` applied to each leaf that is a `kind`."""
    if isinstance(tree, kind):
        return function(tree)
    items = children(tree)
    return tree if items is None else rebuild(tree, [map_leaves(function, item, kind) for item in items])


def leaves(tree: Any, kind: type = Variable) -> list[Any]:
    """The leaves that are a `kind`, in the order in which `map_leaves` visits them."""
    if isinstance(tree, kind):
        return [tree]
    return [leaf for item in children(tree) or () for leaf in leaves(item, kind)]


def inputs_of(arguments: Any) -> list[Variable]:
    """The arguments that are the graph's inputs. A Parameter isn't: it is passed by reference."""
    return [leaf for leaf in leaves(arguments) if not leaf._persistent]


def containers(tree: Any) -> Iterator[Any]:
    """The tuples, lists and dicts, outer ones first."""
    if (items := children(tree)) is not None:
        yield tree
        for item in items:
            yield from containers(item)


def replacing(function: Callable[[Any], Any], tree: Any, kind: type) -> Any:
    """Like `map_leaves`, but a container without such a leaf stays itself, so that changes to it reach its owner."""
    if isinstance(tree, kind):
        return function(tree)
    if (items := children(tree)) is None:
        return tree
    mapped = [replacing(function, item, kind) for item in items]
    return tree if all(map(operator.is_, mapped, items)) else rebuild(tree, mapped)


def with_leaves(tree: Any, replacements: Iterable[Any], kind: type = Variable) -> Any:
    remaining = iter(replacements)
    return map_leaves(lambda _: next(remaining), tree, kind)
