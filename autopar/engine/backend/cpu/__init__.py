"""The CPU back end: its own fusion, kernels through LLVM, and collectives over MPI."""
