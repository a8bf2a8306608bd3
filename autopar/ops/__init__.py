"""Operations on tensors, as functions and as classes, and their gradients."""

from .._namespace import publish
from . import composite, functional
from .custom import *
from .function import *
from .gradients import *
from .language import *
from .legacy.arrays import *
from .legacy.maths import *
from .operations import *
from .own_gradient import *
from .primitive import *

publish(__name__)
