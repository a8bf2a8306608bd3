"""The back ends, which compile and run a rank's graph."""
