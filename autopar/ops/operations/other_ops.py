"""Ops with side effects, and ops on Python's own values."""

from .. import function as F
from .. import language
from ..primitive import Primitive

__all__ = ["Assign", "AssignAdd", "AssignSub", "Depend", "Identity", "Partial", "Print"]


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


class Identity(Primitive):
    compute = staticmethod(F.identity)


class Partial(Primitive):
    compute = staticmethod(language.partial)
