"""Layers."""

from ..._namespace import publish
from .activation import *
from .basic import *
from .container import *
from .embedding import *
from .normalization import *

publish(__name__)
