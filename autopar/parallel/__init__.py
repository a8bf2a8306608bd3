"""How a network is sharded."""

from .._namespace import leave_out_names, publish
from ..train import serialization as _serialization
from ..train._sliced import build_searched_strategy, merge_sliced_parameter
from . import auto_parallel, checkpoint_transform, nn
from .algo_parameter_config import *
from .auto_parallel import *
from .checkpoint_transform import *
from .planning import *
from .replicas import *
from .shard import *
from .verification import *

# MindSpore's other path to it. It can't be defined there, as it needs that module.
vars(_serialization)["load_distributed_checkpoint"] = checkpoint_transform.load_distributed_checkpoint

publish(__name__, "nn")
leave_out_names(__name__, "restore_group_info_list", "set_op_strategy_config")
