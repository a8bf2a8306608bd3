"""Layers."""

from ..._namespace import publish
from .activation import *
from .attention import *
from .basic import *
from .combined import *
from .container import *
from .conv import *
from .embedding import *
from .experts import *
from .image import *
from .normalization import *
from .padding import *
from .pooling import *
from .recurrent import *
from .sync_batch_norm import *
from .transformer import *

publish(__name__)
