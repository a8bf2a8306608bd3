"""MindSpore's private ops. Apart from `SiLU`, its names can be imported, and raise when used."""

from ..._namespace import leave_out_module
from .nn_ops import SiLU  # noqa: F401

leave_out_module(__name__)
