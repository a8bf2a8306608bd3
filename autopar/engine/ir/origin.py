"""Where a node came from, in the user's terms: their line, the Cell and the public op."""

import itertools
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path
from types import FrameType

_PACKAGE = f"{Path(__file__).parents[2]}{os.sep}"
_MODELS = f"{_PACKAGE}models{os.sep}"


class Phase(IntEnum):
    """When a node runs, in a step that loops over micro-batches. In any other step all are BEFORE."""

    BEFORE = 0
    LOOP = 1
    AFTER = 2


@dataclass(frozen=True, slots=True)
class Origin:
    file: str = ""
    line: int = 0
    cells: tuple[str, ...] = ()
    op: str = ""
    call: int = 0
    """Tells the calls of public ops apart: the nodes of one call, and their gradients, share it."""
    backward: bool = False
    recompute: int = 0
    """Not 0 if the user wants it recomputed: a number for the call of the marked Cell, or WITH_RESULTS."""
    is_remat: bool = False
    """Whether it is a node of the forward pass that the backward pass runs again."""
    stage: int | None = None
    """The `pipeline_stage` of its Cell, if that or one around it has one."""
    phase: Phase = Phase.BEFORE
    runs: int = 1
    """How often it runs in a step."""

    def in_backward_pass(self) -> "Origin":
        return replace(self, backward=True)

    @property
    def blame(self) -> str:
        """How an error of the op begins."""
        return f"{self.file}:{self.line}: For '{self.op}', "

    def __str__(self) -> str:
        what = "/".join([*self.cells, self.op]).strip("/")
        where = f"({self.file}:{self.line})" if self.file else ""
        role = "recomputation of" if self.is_remat else "gradient of" if self.backward else ""
        return " ".join(filter(None, [role, what, where]))


WITH_RESULTS = -1
_NOWHERE = Origin()
_current: ContextVar[Origin] = ContextVar("origin", default=_NOWHERE)
_calls = itertools.count(1)


def is_library_file(path: str) -> bool:
    """Whether the file is autopar's own. The bundled models count as the user's code."""
    return path.startswith(_PACKAGE) and not path.startswith(_MODELS)


def _is_generated(frame: FrameType) -> bool:
    """Whether `dataclasses` wrote the function."""
    return frame.f_code.co_qualname.startswith("__create_fn__")


def user_line() -> tuple[str, int]:
    """The innermost line on the stack that the user wrote."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (is_library_file(frame.f_code.co_filename) or _is_generated(frame)):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)


def current_origin() -> Origin:
    return _current.get()


@contextmanager
def attributed_to(origin: Origin) -> Iterator[Origin]:
    token = _current.set(origin)
    try:
        yield origin
    finally:
        _current.reset(token)


def inside_cell(name: str, stage: int | None = None) -> AbstractContextManager[Origin]:
    outer = _current.get()
    stage = outer.stage if stage is None else stage
    return attributed_to(
        Origin(cells=(*outer.cells, name), backward=outer.backward, recompute=outer.recompute, stage=stage)
    )


def marked(recompute: bool | None, with_results: bool) -> AbstractContextManager[Origin | None]:
    """Marks the nodes made inside as to be recomputed, or as not. None leaves that to the enclosing Cell."""
    if recompute is None:
        return nullcontext()
    mark = recompute and (WITH_RESULTS if with_results else next(_calls))
    return attributed_to(replace(_current.get(), recompute=int(mark)))


def new_call(op: str) -> Origin:
    """The origin of a call of the public op `op` that the user's code is making now."""
    file, line = user_line()
    return replace(_current.get(), file=file, line=line, op=op, call=next(_calls))
