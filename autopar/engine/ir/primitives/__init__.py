"""The primitives, one family a file. Every public op is a composition of them.

A class is the primitive; the function beside it applies it, or returns its operand if there is nothing to do.
"""
