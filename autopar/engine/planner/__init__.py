"""Chooses how every value is laid out over the ranks: graph to Plan."""

from .cluster import Cluster, load_cluster
from .layout import Layout, Mesh, batch_layout
from .plan import Plan
from .search import search

__all__ = ["Cluster", "Layout", "Mesh", "Plan", "batch_layout", "load_cluster", "search"]
