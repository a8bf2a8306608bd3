"""Tensors, Parameters, dtypes, seeds and `jit`."""

from .._namespace import leave_out_names, publish
from . import dtype, initializer
from ._recompute import *
from .api import *
from .dtype import *
from .layout import *
from .parameter import *
from .seed import *
from .symbol import *
from .tensor import *

publish(__name__, "dtype")
leave_out_names(__name__, "RowTensor")
