"""Another of MindSpore's paths to the datasets and samplers."""

from .._namespace import leave_out_names
from .images import *  # noqa: F403
from .pipeline import *  # noqa: F403
from .samplers import *  # noqa: F403
from .sources import *  # noqa: F403

LEFT_OUT = ("DatasetCache", "MindDataset", "Schema", "TFRecordDataset")

leave_out_names(__name__, *LEFT_OUT)
