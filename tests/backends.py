"""The back ends that tests run on. With AUTOPAR_TEST_GPU=1, the PyTorch back end's tests run on a GPU."""

import os
from unittest import mock

import numpy as np

from autopar.engine.backend.base import backend_for
from autopar.engine.options import DeviceChoice
from autopar.engine.spmd.outline import outline

ON_GPU = bool(os.environ.get("AUTOPAR_TEST_GPU"))
EXHAUSTIVE = ON_GPU or bool(os.environ.get("AUTOPAR_TEST_ALL"))
"""Whether the slowest tests run on PyTorch too. Each rank takes seconds to import it, and Inductor far longer."""

BACKENDS = ["cpu", "torch"]
SLOW_BACKENDS = BACKENDS if EXHAUSTIVE else ["cpu"]
_TORCH = {"AUTOPAR_BACKEND": "gpu" if ON_GPU else "torch"}
ENVIRONMENTS = {
    "cpu": {"AUTOPAR_BACKEND": "cpu"},
    # Inductor takes seconds for any graph, so most tests run the FX graph as it is, unless asked to compile.
    "torch": _TORCH | {"AUTOPAR_TORCH_COMPILE": os.environ.get("AUTOPAR_TORCH_COMPILE", "0")},
    "inductor": _TORCH | {"AUTOPAR_TORCH_COMPILE": "1"},
}


def run_in_torch(graph, inputs, state=(), kind="torch"):
    """The graph's outputs and its new state, from the PyTorch back end."""
    from autopar.engine.backend.torch.program import TorchProgram

    backend = backend_for(DeviceChoice("torch", ON_GPU))
    with mock.patch.dict(os.environ, ENVIRONMENTS[kind]):
        executable = backend.load(TorchProgram(outline(graph), 0))
    state = [backend.from_host(np.array(array)) for array in state]
    outputs = executable.run([backend.from_host(np.asarray(array)) for array in inputs], state)
    ends = zip([*outputs, *state], (*graph.outputs, *graph.state), strict=True)
    return [backend.to_host(array, value.dtype) for array, value in ends]
