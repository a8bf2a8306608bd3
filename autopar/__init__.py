"""Write a model for one device; autopar finds how to shard it and trains it over MPI."""

from . import common, communication, context, nn, ops
from ._namespace import publish
from .common import *
from .common import dtype
from .context import *
from .ops.gradients import grad, jvp, value_and_grad, vjp

__version__ = "0.1.0"

publish(__name__, "common", "communication", "context", "dtype", "nn", "ops")
