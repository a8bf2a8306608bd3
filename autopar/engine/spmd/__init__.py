"""From a plan to what one rank runs: its SPMD partition of the graph, and its schedule."""
