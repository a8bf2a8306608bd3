"""Times training steps of autopar and of PyTorch side by side: `python -m benchmarks`."""
