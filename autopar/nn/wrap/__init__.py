"""Cells that wrap a network, to train or evaluate it."""

from ..._namespace import publish
from .cell_wrapper import *
from .grad_reducer import *

publish(__name__)
