"""`try` statements. Their handlers run while a graph is traced, and so can't catch what it raises when it runs."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ..ir.builder import NeedsData
from ..ir.graph import Node
from ..ir.primitives.indexing import CheckIndices
from .errors import CaptureError, refusal
from .state import current_scope


@contextmanager
def trying(caught: Callable[[], Any]) -> Iterator[None]:
    """Surround the body of a `try`. `caught` gives the classes that its handlers catch and don't raise again."""
    scope = current_scope()
    nodes, raised = len(scope.builder.nodes), len(scope.root.raised)
    yield
    kinds = [type(error) for error in scope.root.raised[raised:]]
    kinds += [IndexError] * _checks_indices(scope.builder.nodes[nodes:])
    if any(issubclass(kind, caught()) for kind in kinds):
        raise refusal(
            "this `try` catches an error that depends on a tensor, which a graph can't do. Test with `if`.",
            runs_op_by_op=True,
        )


def handling() -> None:
    """Begin a handler. An error that the same code wouldn't raise op by op is not the user's to catch."""
    if isinstance(error := sys.exception(), CaptureError | NeedsData):
        raise error


def _checks_indices(nodes: Iterable[Node]) -> bool:
    return any(
        (isinstance(node.primitive, CheckIndices) and node.inputs[0].data is None)
        or any(_checks_indices(body.nodes) for body in node.primitive.bodies.values())
        for node in nodes
    )
