"""Gradient accumulation over steps. The rest of MindSpore's `boost` is left out."""

from .._namespace import leave_out_names, publish
from .grad_accumulation import GradientAccumulation

publish(__name__)
leave_out_names(
    __name__,
    *("AdaSum", "AutoBoost", "BoostTrainOneStepCell", "BoostTrainOneStepWithLossScaleCell", "DimReduce"),
    *("FreezeOpt", "GradientFreeze", "GroupLossScaleManager", "LessBN", "OptimizerProcess"),
    *("ParameterProcess", "freeze_cell"),
)
