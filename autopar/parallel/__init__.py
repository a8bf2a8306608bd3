"""How a network is sharded."""

from .algo_parameter_config import get_algo_parameters, reset_algo_parameters, set_algo_parameters
from .planning import Plan, plan
from .verification import Verification, verify

__all__ = [
    "Plan",
    "Verification",
    "get_algo_parameters",
    "plan",
    "reset_algo_parameters",
    "set_algo_parameters",
    "verify",
]
