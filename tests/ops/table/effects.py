import numpy as np

from autopar import ops

from . import Case, normal

OLD, NEW = normal(6, 4), normal(6, 4)

CASES = [
    Case("Assign", ops.Assign(), [OLD, NEW], lambda old, new: new, state=1),
    Case("AssignAdd", ops.AssignAdd(), [OLD, NEW], np.add, state=1),
    Case("AssignSub", ops.AssignSub(), [OLD, NEW], np.subtract, state=1),
    Case("Depend", lambda x, y: ops.Depend()(2 * x, y), [OLD, NEW], lambda x, y: 2 * x),
    Case("Identity", lambda x: 2 * ops.Identity()(x), [OLD], lambda x: 2 * x),
]
