"""The choice of a generator for a kernel without a matmul."""

from .body import KernelFrame
from .loops import LoopGenerator
from .scans import generate_scan
from .sorting import SortGenerator
from .target import Target
from .transposes import crossing_loop, generate_in_tiles


def generate_loop_nest(frame: KernelFrame, target: Target) -> None:
    first = frame.kernel.steps[0].operation
    if first == "cumulative_sum":
        generate_scan(frame, target)
    elif first in ("argsort", "descending_argsort"):
        SortGenerator(frame, target).generate()
    elif (crossing := crossing_loop(frame.kernel)) is not None:
        generate_in_tiles(frame, target, crossing)
    else:
        LoopGenerator(frame, target).generate()
