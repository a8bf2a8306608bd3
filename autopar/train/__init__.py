"""`Model`, which runs the loops of training and evaluation, and what it is configured with."""

from .._namespace import add_left_out_submodule, publish
from ..nn.metrics import *
from .amp import build_train_network
from .callback import *
from .dataset_helper import *
from .loss_scale_manager import *
from .model import *
from .serialization import *
from .summary import SummaryRecord

publish(__name__)
add_left_out_submodule(f"{__name__}.node_strategy_pb2")
add_left_out_submodule(f"{__name__}.train_thor")
