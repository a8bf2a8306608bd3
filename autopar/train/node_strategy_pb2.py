"""MindSpore's format of strategy files. Not implemented: a plan file is JSON."""

from .._namespace import leave_out_module

leave_out_module(__name__)
