"""How a network is sharded."""

from .planning import Plan, plan

__all__ = ["Plan", "plan"]
