"""Layers."""

from ..._namespace import publish
from .activation import *
from .attention import *
from .basic import *
from .container import *
from .conv import *
from .embedding import *
from .image import *
from .normalization import *
from .pooling import *
from .recurrent import *

publish(__name__)
