"""Not implemented: its names can be imported, and raise when used."""

from ._namespace import leave_out_module

leave_out_module(
    __name__, "array_creations", "array_ops", "dtypes", "fft", "logic_ops", "math_ops", "utils", "utils_const"
)
