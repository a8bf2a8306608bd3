"""Lowering of one rank's graph to a Program: translation to loops, fusion, scheduling and buffer assignment."""

from .lower import lower
from .program import CpuProgram

__all__ = ["CpuProgram", "lower"]
