"""The ops as functions, at MindSpore 1.x's path."""

from .function import *
from .gradients import grad, jvp, stop_gradient, value_and_grad
