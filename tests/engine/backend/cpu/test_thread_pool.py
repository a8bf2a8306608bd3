"""A rank's threads in company: Ctrl-C, a forked child, and callers on several threads."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from autopar.engine.backend.cpu import thread_pool
from autopar.engine.backend.cpu.executable import CpuExecutable
from autopar.engine.backend.cpu.lowering import lower
from autopar.engine.ir.builder import trace
from autopar.engine.ir.primitives.contraction import contract
from autopar.engine.ir.types import FLOAT32, TensorType

ONES = np.ones((256, 256), np.float32)


def squaring():
    graph = trace(lambda x: [contract("ik,kj->ij", x, x)], [TensorType(ONES.shape, FLOAT32)])
    return CpuExecutable(lower(graph), None, threads=3)


def test_an_interrupted_step_leaves_no_work_to_its_helpers(monkeypatch):
    """They would write into outputs that have been freed."""
    executable, handed_out = squaring(), []

    class Interrupted:
        def put(self, request):
            handed_out.append(request[1])
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(thread_pool, "_workers", lambda count: Interrupted())
        executable.run([ONES], [])
    taken, *_ = handed_out[0]
    assert taken >= 3
    assert (executable.run([ONES], [])[0] == 256).all()


def test_callers_on_several_threads_get_their_own_results():
    executables = [squaring(), squaring()]
    with ThreadPoolExecutor(4) as callers:
        results = callers.map(lambda n: executables[n % 2].run([n * ONES], [])[0], range(40))
        assert all((result == 256 * n * n).all() for n, result in enumerate(results))


def output_on_two_threads(script):
    start = """
        import os, random, signal, threading, numpy, autopar

        square = autopar.jit(lambda x: x @ x)
        ones = autopar.Tensor(numpy.ones((256, 256), numpy.float32))
        square(ones)
    """
    command = [sys.executable, "-c", textwrap.dedent(start + script)]
    run = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "2"}, capture_output=True, timeout=60)
    assert not run.returncode, run.stderr
    return run.stdout.split()


def test_a_forked_child_starts_helpers_of_its_own():
    script = """
        if not os.fork():
            print(square(ones).asnumpy().min(), threading.active_count(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert output_on_two_threads(script) == [b"256.0", b"2"]


def test_steps_go_on_after_ctrl_c_at_any_moment():
    script = """
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        random.seed(0)
        for _ in range(1000):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-4))
                for _ in range(100):
                    square(ones)
            except KeyboardInterrupt:
                pass
        print(square(ones).asnumpy().min())
    """
    assert output_on_two_threads(script) == [b"256.0"]
