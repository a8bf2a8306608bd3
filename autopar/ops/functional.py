"""The ops as functions, at MindSpore 1.x's path."""

from .._namespace import publish
from .function import *
from .gradients import jvp, stop_gradient, value_and_grad, vjp
from .language import *
from .legacy.arrays import *
from .legacy.gradients import grad
from .legacy.maths import *
from .mapping import *

publish(__name__)
