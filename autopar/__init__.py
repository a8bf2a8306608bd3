"""Write a model for one device; autopar finds how to shard it and trains it over MPI."""

from . import (
    amp,
    boost,
    common,
    communication,
    context,
    dataset,
    device_context,
    nn,
    ops,
    parallel,
    runtime,
    train,
)
from ._namespace import leave_out_names, publish
from .common import *
from .common import dtype
from .common.tensor import tensor
from .context import *
from .ops import is_tensor, reshard, vmap
from .ops.gradients import grad, jvp, value_and_grad, vjp
from .parallel import (
    build_searched_strategy,
    get_algo_parameters,
    load_distributed_checkpoint,
    load_segmented_checkpoints,
    merge_pipeline_strategys,
    parameter_broadcast,
    rank_list_for_transform,
    reset_algo_parameters,
    set_algo_parameters,
    shard,
    sync_pipeline_shared_parameters,
    transform_checkpoint_by_rank,
    transform_checkpoints,
    unified_safetensors,
)
from .profiler import Profiler
from .train import *

__version__ = "0.1.0"

from_numpy, manual_seed = common.Tensor.from_numpy, common.set_seed

publish(
    __name__,
    "amp",
    "boost",
    "common",
    "communication",
    "context",
    "dataset",
    "device_context",
    "dtype",
    "nn",
    "ops",
    "parallel",
    "runtime",
    "train",
)
leave_out_names(__name__, "RowTensor", "SparseTensor", "export", "load")

# After `publish`, so that a star import doesn't hide Python's.
bool, int, float, _no_grad = dtype.bool, dtype.int, dtype.float, ops.gradients.no_grad
