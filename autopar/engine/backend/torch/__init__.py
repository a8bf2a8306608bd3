"""The PyTorch back end: a rank's graph becomes FX graphs of ATen ops and functional collectives, for Inductor.

It runs on CUDA with NCCL, and on the CPU with Gloo. Only the device and the transport differ between the two.
"""
