"""Cells that wrap a network, to train or evaluate it."""

from ..._namespace import publish
from .cell_wrapper import *
from .grad_reducer import *
from .loss_scale import *
from .micro_batches import *

publish(__name__)
