"""This process's place among the ranks of a job."""

from .._namespace import publish
from . import management
from .management import *

publish(__name__, "management")
