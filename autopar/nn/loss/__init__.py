"""Losses, as Cells."""

from ..._namespace import publish
from .loss import *
from .margins import *

publish(__name__)
