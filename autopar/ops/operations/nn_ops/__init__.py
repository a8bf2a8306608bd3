"""Layers and losses as ops."""

from ...._namespace import publish
from ..formula_ops import FlashAttentionScore, GridSampler2D, GridSampler3D, RmsNorm
from .activation import *
from .convolution import *
from .image import *
from .loss import *
from .normalization import *
from .pooling import *

publish(__name__)
