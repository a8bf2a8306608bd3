"""The ops as functions, at MindSpore 1.x's path."""

from .._namespace import publish
from .function import *
from .gradients import grad, jvp, stop_gradient, value_and_grad
from .language import *
from .legacy.gradients import vjp

publish(__name__)
