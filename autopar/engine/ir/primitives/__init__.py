"""The primitives, one family per file. Every public op is a composition of them.

A class is the primitive; the function beside it binds it, or returns its operand if there is nothing to do.
"""
