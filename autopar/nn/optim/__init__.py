"""Optimizers: Cells that take gradients and update Parameters."""

from ..._namespace import publish
from .adam import *
from .adaptive import *
from .layerwise import *
from .momentum import *
from .optimizer import *

publish(__name__)
