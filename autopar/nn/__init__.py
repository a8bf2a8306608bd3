"""Cells: layers, losses, optimizers and the wrappers that train them."""

from .._namespace import publish
from .cell import *
from .grad import *
from .layer import *
from .loss import *
from .optim import *
from .wrap import *

publish(__name__)
