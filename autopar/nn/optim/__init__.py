"""Optimizers: Cells that take gradients and update Parameters."""

from ..._namespace import leave_out_names, publish
from .adam import *
from .adaptive import *
from .layerwise import *
from .momentum import *
from .optimizer import *

publish(__name__)
leave_out_names(__name__, "thor")
