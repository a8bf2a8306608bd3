"""The ops as classes: MindSpore's 1.x spelling, and what `shard` pins."""

from ..._namespace import publish
from ..legacy.arrays import ScalarToArray, ScalarToTensor, TupleToArray
from ..legacy.layers import *
from ..legacy.updates import *
from ..own_gradient import HookBackward, InsertGradientOf
from .array_ops import *
from .comm_ops import *
from .debug_ops import *
from .formula_ops import *
from .math_ops import *
from .nn_ops import *
from .other_ops import *
from .random_ops import *

publish(__name__)
