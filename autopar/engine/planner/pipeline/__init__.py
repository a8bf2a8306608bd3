"""Pipeline parallelism: stage boundaries, a graph for each stage, and the search over stage counts."""
