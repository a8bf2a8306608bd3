"""Chooses how every value is laid out over the ranks: graph to Plan."""

from .cluster import Cluster, load_cluster, parse_bytes
from .fitted import DoesNotFit, FittedPlan
from .fitting import fit
from .footprint import Footprint
from .hand_made import STRATEGIES, STRATEGY_NAMES, StrategyError
from .layout import Layout, Mesh, batch_layout
from .plan import Plan
from .search import Search, search

__all__ = [
    "STRATEGIES",
    "STRATEGY_NAMES",
    "Cluster",
    "DoesNotFit",
    "FittedPlan",
    "Footprint",
    "Layout",
    "Mesh",
    "Plan",
    "Search",
    "StrategyError",
    "batch_layout",
    "fit",
    "load_cluster",
    "parse_bytes",
    "search",
]
