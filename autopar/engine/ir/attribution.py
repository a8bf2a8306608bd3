"""The source info and tags that new nodes get, held in a context variable during tracing."""

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

from .origin import Origin, user_line
from .tags import WITH_RESULTS, NodeTags


class Attribution(NamedTuple):
    """A node's origin and tags. Its `str` is the node's name in errors, plans and profiles."""

    origin: Origin = Origin()
    tags: NodeTags = NodeTags()

    def with_tags(self, **changes: Any) -> "Attribution":
        return Attribution(self.origin, replace(self.tags, **changes))

    def __str__(self) -> str:
        role = "recomputation of" if self.tags.is_remat else "gradient of" if self.tags.backward else ""
        return f"{role} {self.origin}".strip()


UNATTRIBUTED = Attribution()
_current: ContextVar[Attribution] = ContextVar("attribution", default=UNATTRIBUTED)
_calls = itertools.count(1)


def current_attribution() -> Attribution:
    return _current.get()


def current_origin() -> Origin:
    return _current.get().origin


@contextmanager
def attributed_to(attribution: Attribution) -> Iterator[Origin]:
    token = _current.set(attribution)
    try:
        yield attribution.origin
    finally:
        _current.reset(token)


def inside_cell(name: str, stage: int | None = None) -> AbstractContextManager[Origin]:
    origin, tags = _current.get()
    inner = NodeTags(
        backward=tags.backward, recompute=tags.recompute, stage=tags.stage if stage is None else stage
    )
    return attributed_to(Attribution(Origin(cells=(*origin.cells, name)), inner))


def marked(recompute: bool | None, with_results: bool) -> AbstractContextManager[Origin | None]:
    """Mark the nodes created inside for rematerialization, or against it. None inherits the enclosing Cell's mark."""
    if recompute is None:
        return nullcontext()
    mark = recompute and (WITH_RESULTS if with_results else next(_calls))
    return attributed_to(_current.get().with_tags(recompute=int(mark)))


def new_call(op: str) -> Attribution:
    """The attribution for a new call of the public op `op`, at the user's current line."""
    origin, tags = _current.get()
    return Attribution(Origin(*user_line(), origin.cells, op), replace(tags, call=next(_calls)))
