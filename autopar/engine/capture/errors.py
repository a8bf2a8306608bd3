"""Errors for Python that a graph can't express."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..ir.builder import NeedsData
from ..ir.origin import user_line
from .state import Scope


class CaptureError(ValueError, RuntimeError):
    """Python that can't become a graph. The message has the user's line and another way to write it."""


class NoGraph(CaptureError, NeedsData):
    """Python that runs op by op, even where a graph was asked for."""


FROM_TRACING = "_raised_while_tracing"
"""The attribute that marks an error after which nothing has run or changed."""


def refusal(reason: str, runs_op_by_op: bool = False, where: tuple[Any, ...] = ()) -> CaptureError:
    file, line = where or user_line()
    return (NoGraph if runs_op_by_op else CaptureError)(f"{file}:{line}: {reason}")


def number_as_key() -> CaptureError:
    return refusal(
        "a number that a tensor decides can't be a key of a dict or set in a graph. Index a list or a tensor.",
        runs_op_by_op=True,
    )


@contextmanager
def explaining_lost_variables(scope: Scope) -> Iterator[None]:
    """Explain the NameError of a variable whose values on two paths couldn't be joined.

    Such a variable is left unbound, which matters only if it is used.
    """
    try:
        yield
    except NameError as error:
        named = re.search(r"variable '(\w+)'", str(error))
        if not named or named[1] not in scope.lost:
            raise
        use = traceback.extract_tb(error.__traceback__)[-1]
        explained = CaptureError(f"{use.filename}:{use.lineno}: {scope.lost[named[1]]}")
        raise explained.with_traceback(error.__traceback__) from None
