"""Layers and losses as ops."""

from .. import function as F
from ..primitive import Primitive

__all__ = ["ReLU", "Sigmoid", "Tanh"]


class ReLU(Primitive):
    compute = staticmethod(F.relu)


class Sigmoid(Primitive):
    compute = staticmethod(F.sigmoid)


class Tanh(Primitive):
    compute = staticmethod(F.tanh)
