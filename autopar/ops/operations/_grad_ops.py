"""MindSpore's path to the gradient ops."""

from ..legacy.gradient_ops import *  # noqa: F403
