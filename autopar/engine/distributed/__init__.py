"""The control plane, over MPI: launch, barriers, shutdown and the watchdog."""
