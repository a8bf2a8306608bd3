"""MindSpore's text transforms, which autopar leaves out. Tokenize in `map`, or with the `hub` extra's tokenizers."""

from .._namespace import leave_out_module

leave_out_module(__name__, "transforms", "utils")
