"""From a Kernel to machine code, by way of LLVM IR with explicit vectors."""

from .jit import MachineCode, compile_kernel, compile_runner, compile_team_runner
from .runner import COUNTERS
from .target import Target, host

__all__ = [
    "COUNTERS",
    "MachineCode",
    "Target",
    "compile_kernel",
    "compile_runner",
    "compile_team_runner",
    "host",
]
