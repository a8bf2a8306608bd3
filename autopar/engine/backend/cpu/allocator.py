"""Aligned host memory for tensors, on huge pages where possible."""

import contextlib
import ctypes
import itertools
import mmap

import numpy as np

from ...ir.types import TensorType
from .lowering.arena import CACHE_LINE

_HUGE_PAGE = 2 << 20
_NO_BYTES = ctypes.c_char * 0

# Cache colouring: arrays with the same offset in a page compete for the same cache sets, and an optimizer walks a
# parameter and its moments side by side.
_staggers = itertools.cycle(range(0, 64 << 10, 69 * CACHE_LINE))


def allocate(type: TensorType) -> np.ndarray:
    """A C-contiguous array of zeros that starts on a cache line and, if it is large, lies on huge pages."""
    if type.nbytes < _HUGE_PAGE:
        memory = np.zeros(type.nbytes + CACHE_LINE, np.uint8)
        return np.ndarray(type.shape, type.dtype, memory, -address(memory) % CACHE_LINE)
    stagger = next(_staggers)
    pages = mmap.mmap(-1, type.nbytes + stagger + _HUGE_PAGE, mmap.MAP_PRIVATE)
    memory = np.frombuffer(pages, np.uint8)
    start = -address(memory) % _HUGE_PAGE
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has them.
        pages.madvise(mmap.MADV_HUGEPAGE, start, type.nbytes + stagger)
    return np.ndarray(type.shape, type.dtype, memory, start + stagger)


def address(array: np.ndarray) -> int:
    try:  # four times as fast as `array.ctypes`
        return ctypes.addressof(_NO_BYTES.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):  # it is read-only or strided, or of a dtype that Python's buffers lack
        return array.ctypes.data
