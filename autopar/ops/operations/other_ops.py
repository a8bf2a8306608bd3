"""Ops with side effects."""

from .. import function as F
from ..primitive import Primitive

__all__ = ["Assign", "AssignAdd", "AssignSub", "Depend", "Print"]


class Assign(Primitive):
    compute = staticmethod(F.assign)


class AssignAdd(Primitive):
    compute = staticmethod(F.assign_add)


class AssignSub(Primitive):
    compute = staticmethod(F.assign_sub)


class Depend(Primitive):
    compute = staticmethod(F.depend)


class Print(Primitive):
    compute = staticmethod(F.print_)
