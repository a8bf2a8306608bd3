"""MindSpore's import path for optimizers that other files of this package define."""

from . import *  # noqa: F403
