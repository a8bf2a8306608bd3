"""Transforms of any column, for `Dataset.map` or to be called on arrays."""

from ..._namespace import leave_out_names, publish
from .transforms import *

publish(__name__)
leave_out_names(__name__, "Mask", "Plugin", "Relational", "Slice", "Unique")
