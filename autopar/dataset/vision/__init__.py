"""Transforms of images, which are PIL's or arrays [height, width, channels].

As in MindSpore, the kind decides the arithmetic: arrays get OpenCV's, and PIL images Pillow's.
"""

from ..._namespace import leave_out_names, publish
from . import transforms, utils
from .transforms import *
from .utils import *

publish(__name__)
leave_out_names(__name__, *transforms.LEFT_OUT)
