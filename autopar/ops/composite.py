"""Functions of functions, at MindSpore's path."""

from .gradients import GradOperation

__all__ = ["GradOperation", "grad_all"]

grad_all = GradOperation(get_all=True)
