"""Cells: layers, losses, optimizers and the wrappers that train them."""

from .._namespace import leave_out_names, publish
from . import utils
from .cell import *
from .dynamic_lr import *
from .grad import *
from .layer import *
from .learning_rate_schedule import *
from .loss import *
from .metrics import *
from .optim import *
from .utils import no_init_parameters
from .wrap import *
from .wrap import MicroBatchInterleaved, PipelineCell

publish(__name__, "utils")
leave_out_names(__name__, "GraphCell", "thor")
