"""Mixed precision, at MindSpore 2's path."""

from ._namespace import publish
from .train.amp import *  # noqa: F403

publish(__name__)
