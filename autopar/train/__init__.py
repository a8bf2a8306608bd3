"""`Model`, which runs the loops of training and evaluation, and what it is configured with."""

from .._namespace import leave_out_names, publish
from ..nn.metrics import *
from .amp import build_train_network
from .callback import *
from .dataset_helper import *
from .loss_scale_manager import *
from .model import *
from .serialization import *

publish(__name__)
leave_out_names(__name__, "SummaryRecord")
