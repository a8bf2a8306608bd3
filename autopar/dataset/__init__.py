"""Datasets: a source of rows, and stages such as `shuffle`, `map` and `batch`."""

from .._namespace import leave_out_names, publish
from . import config, engine, transforms, vision
from .images import *
from .pipeline import *
from .pipeline import zip_datasets as zip
from .samplers import *
from .sources import *

publish(__name__, "config", "transforms", "vision")
leave_out_names(__name__, *engine.LEFT_OUT)
