"""Ops that rearrange elements."""

from .. import function as F
from ..primitive import Primitive

__all__ = ["Cast", "ExpandDims", "Gather", "OnesLike", "Reshape", "Select", "Transpose", "ZerosLike"]


class Cast(Primitive):
    compute = staticmethod(F.cast)


class Reshape(Primitive):
    compute = staticmethod(F.reshape)


class Transpose(Primitive):
    compute = staticmethod(F.transpose)


class ExpandDims(Primitive):
    compute = staticmethod(F.expand_dims)


class Gather(Primitive):
    compute = staticmethod(F.gather)


class Select(Primitive):
    compute = staticmethod(F.select)


class ZerosLike(Primitive):
    compute = staticmethod(F.zeros_like)


class OnesLike(Primitive):
    compute = staticmethod(F.ones_like)
