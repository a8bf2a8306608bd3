"""From a Python function to a graph: tracing, with a small rewrite of the source for control flow."""
