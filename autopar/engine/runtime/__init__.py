"""The runtime: binds a compiled step to its inputs and Parameters, and runs it on a back end."""
