"""Code that `Model` calls around each run, epoch and step."""

from ..._namespace import leave_out_names, publish
from ._base import Callback, LambdaCallback, RunContext, _InternalCallbackParam
from ._checkpoint import CheckpointConfig, ModelCheckpoint
from ._monitors import History, LossMonitor, TimeMonitor
from ._plateau import EarlyStopping, ReduceLROnPlateau
from ._rates import LearningRateScheduler
from ._request_exit import OnRequestExit
from ._summary import SummaryCollector

publish(__name__)
leave_out_names(__name__, "_set_cur_net")
