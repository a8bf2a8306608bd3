"""Graph-to-graph rewrites that come before, or within, planning."""
