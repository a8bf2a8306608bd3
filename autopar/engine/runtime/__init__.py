"""Runs a Program: its buffers, its kernels and its collectives."""
