"""Code generation: from a Kernel to machine code, through LLVM IR with explicit vectors."""

from .jit import MachineCode, compile_kernel, compile_pool_runner, compile_runner
from .runner import COUNTERS
from .target import Target, host

__all__ = [
    "COUNTERS",
    "MachineCode",
    "Target",
    "compile_kernel",
    "compile_pool_runner",
    "compile_runner",
    "host",
]
