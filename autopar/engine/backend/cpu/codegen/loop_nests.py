"""The choice of a generator for a kernel without a matmul."""

from .body import KernelFrame
from .loops import LoopGenerator
from .target import Target


def generate_loop_nest(frame: KernelFrame, target: Target) -> None:
    LoopGenerator(frame, target).generate()
