"""The choices that transforms of images take."""

import enum

__all__ = ["Border", "Inter", "SliceMode"]


class Inter(enum.IntEnum):
    """An interpolation. ANTIALIAS is Pillow's Lanczos filter, and PILCUBIC Pillow's bicubic one for arrays."""

    NEAREST = 0
    ANTIALIAS = 1
    BILINEAR = LINEAR = 2
    BICUBIC = CUBIC = 3
    AREA = 4
    PILCUBIC = 5


class Border(enum.StrEnum):
    """What padding holds: the modes of `numpy.pad` that have these names."""

    CONSTANT = "constant"
    EDGE = "edge"
    REFLECT = "reflect"
    SYMMETRIC = "symmetric"


class SliceMode(enum.IntEnum):
    """Whether `SlicePatches` pads an image that doesn't divide evenly, or drops the rest."""

    PAD = 0
    DROP = 1
