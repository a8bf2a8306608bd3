"""NumPy's functions, on Tensors. As in MindSpore, new tensors hold int32 or float32 unless a dtype is given."""

import math

from .._namespace import add_left_out_submodule, leave_out_names, publish
from ..common.dtype import (
    bool_,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from .array_creations import *
from .array_ops import *
from .logic_ops import *
from .math_ops import *

int_, float_ = int32, float32
pi, inf, nan, PINF, NINF = math.pi, math.inf, math.nan, math.inf, -math.inf

publish(__name__)
leave_out_names(
    __name__,
    "apply_along_axis", "apply_over_axes", "array_str", "bartlett", "blackman", "convolve", "corrcoef",
    "correlate", "cov", "cross", "digitize", "ediff1d", "gcd", "geomspace", "gradient", "hamming", "hanning",
    "histogram", "histogram2d", "histogram_bin_edges", "histogramdd", "interp", "intersect1d", "ix_", "lcm",
    "matrix_power", "mgrid", "multi_dot", "nancumsum", "nanmax", "nanmin", "nanstd", "nanvar", "ogrid",
    "piecewise", "polyadd", "polyder", "polyint", "polymul", "polysub", "polyval", "promote_types",
    "ravel_multi_index", "result_type", "setdiff1d", "trapz", "tril_indices_from", "triu_indices_from",
    "unravel_index", "unwrap", "vander",
)  # fmt: skip
for _name in ("dtypes", "fft", "utils", "utils_const"):
    add_left_out_submodule(f"{__name__}.{_name}")
