"""MindSpore's import path for layers that other files of this package define."""

from . import *  # noqa: F403
