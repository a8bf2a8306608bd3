"""Collectives on host memory."""
