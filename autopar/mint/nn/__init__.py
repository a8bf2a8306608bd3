"""Layers with PyTorch's arguments, names of Parameters and initial values."""

from ..._namespace import leave_out_names, publish
from ...nn import Cell
from . import functional
from ._stateless import *
from ._weighted import *

publish(__name__, "functional")
leave_out_names(__name__, "MaxUnpool2d")
