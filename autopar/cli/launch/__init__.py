"""Starting ranks under mpiexec."""
