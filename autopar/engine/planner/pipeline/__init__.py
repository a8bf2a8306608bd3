"""Micro-batches and pipeline stages: rewrites of the graph, tried around the search."""
