"""MindSpore's API in PyTorch's style: thin layers over `ops`, each with one exact signature."""

from .._namespace import add_left_out_submodule, leave_out_names, publish
from . import distributed, nn, optim
from ._arrays import *
from ._creation import *
from ._maths import *
from ._reductions import *
from .nn.functional import conv2d, sigmoid, softmax

publish(__name__, "distributed", "nn", "optim")
leave_out_names(
    __name__,
    "addr_", "batch_norm_elemt", "batch_norm_gather_stats_with_counts", "batch_norm_stats", "conv_tbc",
    "erfinv", "gcd", "histc", "imag", "inverse", "npu_gelu", "polar", "real", "triangular_solve",
    "unique_consecutive", "vdot",
)  # fmt: skip
for _name in ("linalg", "special"):
    add_left_out_submodule(f"{__name__}.{_name}")
