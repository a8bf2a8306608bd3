"""Source info: the user's line, Cell and op that a node came from. It names a node, and changes no result."""

import contextlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

_PACKAGE = f"{Path(__file__).parents[2]}{os.sep}"
_MODELS = f"{_PACKAGE}models{os.sep}"


@dataclass(frozen=True, slots=True)
class Origin:
    file: str = ""
    line: int = 0
    cells: tuple[str, ...] = ()
    op: str = ""

    @property
    def blame(self) -> str:
        """The prefix of the op's error messages."""
        return f"{self.file}:{self.line}: For '{self.op}', "

    def __str__(self) -> str:
        what = "/".join([*self.cells, self.op]).strip("/")
        where = f"({self.file}:{self.line})" if self.file else ""
        return f"{what} {where}".strip()


def is_library_file(path: str) -> bool:
    """Whether the file is autopar's own. The bundled models count as the user's code."""
    return path.startswith(_PACKAGE) and not path.startswith(_MODELS)


def _is_wrapper(frame: FrameType) -> bool:
    """Whether the frame is of a function that `dataclasses` generated, or of a context manager's wrapper."""
    return frame.f_code.co_qualname.startswith("__create_fn__") or frame.f_globals is vars(contextlib)


def user_line() -> tuple[str, int]:
    """The innermost line on the stack that the user wrote."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (is_library_file(frame.f_code.co_filename) or _is_wrapper(frame)):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)
