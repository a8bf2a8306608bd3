"""From a graph to one rank's Program: partition, fusion, schedule and arena."""

from .lower import lower
from .program import Program

__all__ = ["Program", "lower"]
