"""Losses, as Cells."""

from ..._namespace import publish
from .loss import *

publish(__name__)
