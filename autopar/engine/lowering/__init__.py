"""From a graph to one rank's Program: partition, fusion, schedule and arena."""

from .program import Program
from .stages import lower

__all__ = ["Program", "lower"]
