"""MindSpore's path to the gradient ops."""

from ..._namespace import publish
from ..legacy.gradient_ops import *  # noqa: F403

publish(__name__)
