"""Write a model for one device; autopar finds how to shard it and trains it over MPI."""

from . import amp, boost, common, communication, context, dataset, nn, ops, parallel, train
from ._namespace import leave_out_names, publish
from .common import *
from .common import dtype
from .context import *
from .ops.gradients import grad, jvp, value_and_grad, vjp
from .train import *

__version__ = "0.1.0"

publish(
    __name__,
    "amp",
    "boost",
    "common",
    "communication",
    "context",
    "dataset",
    "dtype",
    "nn",
    "ops",
    "parallel",
    "train",
)
leave_out_names(__name__, "RowTensor", "SparseTensor", "export", "load")
