"""Datasets: a source of rows, and stages such as `shuffle`, `map` and `batch`."""

from .._namespace import publish
from . import config
from .pipeline import *
from .sources import *

publish(__name__, "config")
