"""From a Kernel to machine code, by way of LLVM IR with explicit vectors."""

from .jit import MachineCode, compile_kernel, compile_runner
from .target import Target, host

__all__ = ["MachineCode", "Target", "compile_kernel", "compile_runner", "host"]
