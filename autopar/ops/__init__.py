"""Operations on tensors, as functions and as classes, and their gradients."""

from .._namespace import leave_out_names, publish
from . import composite, custom, functional, primitive
from .custom import *
from .function import *
from .gradients import *
from .language import *
from .legacy.arrays import *
from .legacy.maths import *
from .mapping import *
from .operations import *
from .own_gradient import *
from .primitive import *

# MindSpore's path to it. It can't be defined there, as it needs gradients, which need `Primitive`.
vars(primitive)["PrimitiveWithInfer"] = custom.PrimitiveWithInfer

publish(__name__)
leave_out_names(__name__, "CTCLoss", "DynamicRNN", "NMSWithMask", "ROIAlign", "RandomChoiceWithMask")
