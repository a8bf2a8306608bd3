"""The config of a training job."""

from ...engine.util.toml import find_config
from .checks import require_same_training
from .keys import (
    FIELD,
    HUB_DATASET,
    Data,
    JobConfig,
    Lora,
    Model,
    Parallel,
    Sample,
    Train,
    batch_shape,
    best_dtype,
    has_frozen_weights,
    paths_in,
    with_dtype,
)
from .loading import as_toml, default_job, load_job, load_without_devices, with_changes
