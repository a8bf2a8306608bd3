"""Not implemented: its names can be imported, and raise when used."""

from ..._namespace import leave_out_module

leave_out_module(__name__)
