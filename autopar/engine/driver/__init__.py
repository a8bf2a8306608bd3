"""The compiler driver: runs the passes in order, and caches their results."""
