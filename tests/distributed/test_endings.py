"""A job whose ranks part ways ends promptly, says why, and leaves nothing behind."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.backends import SLOW_BACKENDS
from tests.cli.helpers import start, wait_until
from tests.mpi import run_ranks

START = """\
import os, sys
import numpy as np
import autopar
from autopar import Parameter, Tensor, context, nn, ops
from autopar.communication import get_rank, init
RANK = get_rank()
print("pid", os.getpid(), flush=True)
def start(mode="auto_parallel"):
    context.set_auto_parallel_context(parallel_mode=mode, full_batch=True)
    net = nn.Dense(4, 4)
    step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), nn.SGD(net.trainable_params()))
    return step, np.ones((2, 4), np.float32)
def show_shared_memory():
    print("maps", *{line.split()[5] for line in open("/proc/self/maps") if "/dev/shm/" in line})
"""


def is_running(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


@pytest.fixture
def failure(tmp_path):
    """Runs a job that must fail, and gives its messages. `@name` stands for the line that ends in `# name`."""

    def run(body, ranks=2):
        script = tmp_path / "job.py"
        script.write_text(START + textwrap.dedent(body))
        result = run_ranks(ranks, script, check=False, timeout=60)
        assert result.returncode != 0, result.stdout
        # mpirun doesn't wait for the ranks that it kills
        wait_until(lambda: not any(map(is_running, re.findall(r"pid (\d+)", result.stdout))), 20)
        assert not any(map(os.path.exists, re.findall(r"/dev/shm/\w+", result.stdout)))
        messages = result.stderr
        for number, line in enumerate(script.read_text().splitlines(), 1):
            if "  # " in line:
                messages = re.sub(
                    rf"{re.escape(str(script))}:{number}\b", f"@{line.split('# ')[1]}", messages
                )
        return messages

    return run


@pytest.mark.parametrize("mode", ["auto_parallel", "data_parallel"])
@pytest.mark.parametrize("backend", SLOW_BACKENDS, indirect=True)
def test_one_rank_has_an_extra_batch(failure, mode, backend):
    messages = failure(f"""
        init()
        step, x = start("{mode}")
        show_shared_memory()
        for _ in range(3 - RANK):
            step(x, x)  # loop
    """)
    assert re.search("rank 0 began a step of TrainOneStepCell (in PyTorch |on a GPU )?at @loop", messages)
    assert "rank 1 finished" in messages


@pytest.mark.parametrize("backend", SLOW_BACKENDS, indirect=True)
def test_exception_on_one_rank(failure, backend):
    messages = failure("""
        step, x = start()
        for index in range(3):
            step(x, x)
            show_shared_memory()
            1 / (RANK + index - 2)
    """)
    assert "rank 1 failed" in messages and "1 / (RANK + index - 2)" in messages
    assert messages.count("ZeroDivisionError") == 1


@pytest.mark.parametrize("other", ["init()", "pass", "import time; time.sleep(100)"])
def test_exception_before_mpi_is_loaded(failure, other):
    assert "KeyError: 'early'" in failure(f"""
        if RANK == 1:
            raise KeyError("early")
        {other}
    """)


@pytest.mark.parametrize(("rank", "ending"), [(0, "raise SystemExit(3)"), (2, "os._exit(0)")])
def test_exit_before_mpi_is_loaded(failure, rank, ending):
    assert "1 of the 3 ranks on this host exited before joining" in failure(
        f"if RANK == {rank}: {ending}\ninit()", ranks=3
    )


def test_a_rank_that_is_killed_while_another_loads_mpi_leaves_no_shared_memory(tmp_path):
    script = f"""
        import os, pathlib, time
        from autopar.communication import get_rank, init
        from autopar.engine.distributed.processes import shared_memory
        first = pathlib.Path({str(tmp_path / "first")!r})
        if get_rank() == 0:
            first.with_suffix(".new").write_text(str(os.getpid()))
            first.with_suffix(".new").rename(first)
            init()
        while not (first.exists() and (files := shared_memory(int(first.read_text())))):
            time.sleep(0.05)
        print(*map(os.fsdecode, files), flush=True)
        time.sleep(0.5)
        os.kill(os.getpid(), 9)
    """
    if b"HYDRA" not in subprocess.check_output([Path(sys.executable).with_name("mpirun"), "--version"]):
        pytest.skip("only MPICH's files are removed")
    (file,) = re.findall(r"/dev/shm/\w+", run_ranks(2, script, check=False).stdout)
    wait_until(lambda: not os.path.exists(file), 10)


def test_a_rank_that_exits_at_once_fails_the_job_even_with_status_0(failure):
    messages = failure("init()\nRANK and os._exit(0)  # exit\n")
    assert "rank 1 called os._exit(0) at @exit" in messages


def test_a_rank_that_is_only_late_is_waited_for():
    run_ranks(2, START + "import time; time.sleep(3 * RANK); init()")


def test_exit_while_the_others_step(failure):
    messages = failure(
        """
        step, x = start()
        if RANK == 2:
            sys.exit(0)  # exit
        step(x, x)  # step
        """,
        ranks=3,
    )
    assert "ranks 0-1 began a step of TrainOneStepCell at @step" in messages
    assert "rank 2 finished by sys.exit(0) at @exit" in messages


def test_error_inside_a_step_cannot_be_swallowed(failure, backend):
    assert "rank 0 failed" in failure("""
        start()
        show = autopar.jit(lambda x: (ops.print_(x), x.sum())[1])
        if RANK == 0:
            sys.stdout.close()
        try:
            show(np.ones(2))
        except ValueError:
            pass
    """)


@pytest.mark.parametrize("backend", SLOW_BACKENDS, indirect=True)
def test_one_rank_reads_a_sharded_parameter(failure, backend):
    messages = failure("""
        start()
        weight = Parameter(np.ones(4), "w")
        negate = autopar.jit(lambda: ops.Neg().shard(((2,),))(weight))
        negate()
        if RANK == 0:
            weight.asnumpy()  # read
        negate()  # step
    """)
    assert "rank 0 began to read 'w', which is sharded, at @read" in messages
    assert re.search("rank 1 began a step of .* at @step", messages)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            "nn.Dense(4, 4, Tensor(np.random.rand(4, 4).astype('f')))(x)",
            "'weight' is not the same on all ranks",
        ),
        ("autopar.set_seed(RANK); nn.Dense(4, 4)(x)", "is not the same on all ranks"),
        ("step(x, x); RANK and step.weights[0].set_data(1); step(x, x)", "rank 0 left it as it was"),
        ("step(x, x + RANK)", "input 1 is not the same on all ranks"),
        ("step(x, x); step(x[RANK:], x[RANK:])", "rank 1 passed (float32[1,4], float32[1,4]) at @here"),
        ("autopar.jit(lambda x: x * (2 + RANK))(x)", "the ranks built different graphs at @here"),
    ],
)
def test_ranks_that_differ_in_the_automatic_mode(failure, body, expected):
    assert expected in failure(f"step, x = start()\n{body}  # here\n")


def test_launcher_of_another_mpi_is_refused():
    pretence = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}
    result = run_ranks(None, "import autopar; autopar.communication.init()", check=False, env=pretence)
    assert result.returncode != 0
    assert result.stderr.count("the launcher started 2 ranks, but the MPI library sees 1") == 1


def test_status_that_all_ranks_exit_with_is_kept():
    script = "import sys, autopar; autopar.communication.init(); sys.exit(3)"
    result = run_ranks(2, script, check=False)
    assert (result.returncode, result.stderr) == (3, "")


def test_an_error_of_all_ranks_is_shown_once(failure):
    assert failure("init()\n1 / 0\n", ranks=3).count("ZeroDivisionError") == 1


def test_different_errors_are_all_shown(failure):
    messages = failure("init()\nraise KeyError(RANK)\n")
    assert "KeyError: 0" in messages and "KeyError: 1" in messages


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("RANK or ops.all_reduce(x)", "ranks 1-2 finished"),
        (
            "ops.all_reduce(x[RANK:])",
            "rank 1 began all_reduce(float32[1], group=(0, 1, 2), combine=sum) at @here",
        ),
        ("RANK or ops.all_gather(x, 'pair')", "rank 0 began all_gather(float32[2], group=(0, 1)"),
        ("RANK < 2 and autopar.jit(lambda x: ops.all_reduce(x, group='pair'))(x[RANK:])", "rank 2 finished"),
    ],
)
def test_communication_ops_that_dont_match(failure, body, expected):
    start = "init(); x = ops.ones(2); autopar.communication.create_group('pair', [0, 1])"
    assert expected in failure(f"{start}\n{body}  # here\n", ranks=3)


@pytest.mark.parametrize("backend", SLOW_BACKENDS, indirect=True)
def test_a_stuck_rank_and_a_stopped_one_are_named(failure, backend):
    messages = failure(
        """
        import signal, time
        step, x = start()
        step(x, x)
        show_shared_memory()
        context.set_auto_parallel_context(timeout=2)
        if RANK == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
        if RANK == 2:
            time.sleep(1000)  # stuck
        step(x, x)  # step
        """,
        ranks=3,
    )
    assert messages.count("kept the others waiting for more than the timeout of 2 s") == 1
    assert "rank 0 silent: stopped" in messages and "rank 2 idle at @stuck" in messages
    assert "rank 1 waiting for all ranks at @step" in messages


@pytest.mark.parametrize(
    "stuck",
    [
        "while RANK: x = ops.sin(x)  # here",
        "@autopar.jit\ndef traced(x):\n    while RANK: x.shape  # here\ntraced(x)",
        "handler = lambda: time.sleep(1000 * RANK)  # here",
    ],
)
def test_a_rank_that_is_stuck_under_a_call_of_autopar_or_at_exit(failure, stuck):
    before = "import atexit, time; atexit.register(lambda: handler()); handler = int; x = ops.ones(1 << 20)"
    messages = failure(f"{before}\ninit(); context.set_auto_parallel_context(timeout=1)\n{stuck}\n")
    assert "rank 1 kept the others waiting" in messages
    assert re.search("rank 1 (computing|idle) at @here", messages)  # A starved rank looks idle.


MIDWAY = """
    import signal, time
    start("data_parallel")
    class Hook(ops.PrimitiveWithInfer):
        infer_shape = infer_dtype = lambda self, x: x
        def kernel(self, x):
            if RANK and x[0]:
                {fault}  # fault
            return x
    step = autopar.jit(lambda x: ops.all_reduce(Hook("Hook")(x)))
    step(np.zeros(2, np.float32)).asnumpy()
    context.set_auto_parallel_context(timeout=2)
    step(np.ones(2, np.float32)).asnumpy()  # step
"""


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("os.kill(os.getpid(), signal.SIGSTOP)", "rank 1 silent: stopped"),
        ("time.sleep(1000)", "rank 1 idle at @fault"),
        ("1 / 0", "rank 1 failed"),
    ],
)
def test_a_rank_that_fails_while_the_other_is_in_a_collective_is_named(failure, backend, fault, expected):
    messages = failure(MIDWAY.format(fault=fault))
    assert expected in messages and "rank 0 failed" not in messages


def test_a_rank_that_is_killed_while_the_other_is_in_a_collective_is_named(tmp_path, backend):
    fault = "os.kill(os.getpid(), signal.SIGKILL)"
    (script := tmp_path / "job.py").write_text(START + textwrap.dedent(MIDWAY.format(fault=fault)))
    job = start("run", "-n", 2, script)
    _, messages = job.communicate(timeout=60)
    assert job.returncode and re.search("rank 1 .* was killed by SIGKILL", messages)
    assert "rank 0 failed" not in messages


def test_groups_that_wait_for_each_other_need_no_timeout(failure):
    messages = failure(
        """
        init()
        if RANK < 2:  # So rank 2 never creates the group that rank 1 waits in.
            autopar.communication.create_group("next", [RANK, RANK + 1])
            ops.all_reduce(ops.ones(1), group="next")  # here
        """,
        ranks=3,
    )
    assert "the ranks wait for each other" in messages
    assert "at @here, waiting for rank 2" in messages and "rank 2 finished, waiting for all ranks" in messages


def test_a_rank_that_is_stuck_before_it_joins(failure):
    assert "rank 1 didn't join the job within the timeout of 1 s" in failure("""
        context.set_auto_parallel_context(timeout=1)
        import time; time.sleep(1000 * RANK)
        init()
    """)


def test_the_default_timeout_ends_a_rank_that_polls(failure):
    assert "rank 1 computing at @here" in failure("""
        from autopar.engine.distributed.watchdog import hang_detection
        init()
        hang_detection.DEFAULT_TIMEOUT = 1.5
        while RANK: pass  # here
        ops.all_reduce(ops.ones(1))
    """)


def test_planning_outlasts_the_timeout():
    """So does time that nobody waits."""
    script = """
        import time
        def compute(seconds):
            end = time.monotonic() + seconds
            while time.monotonic() < end: pass
        init()
        context.set_auto_parallel_context(timeout=1.5)
        compute.__code__ = compute.__code__.replace(co_filename=autopar.engine.planner.__file__)
        def wait_for_compiler(seconds): time.sleep(seconds)
        inductor = os.path.join(autopar.engine.__path__[0], "backend", "torch", "inductor.py")
        wait_for_compiler.__code__ = wait_for_compiler.__code__.replace(co_filename=inductor)
        time.sleep(5)
        compute(3 * RANK)
        wait_for_compiler(3 * RANK)
        ops.all_reduce(ops.ones(1))
    """
    run_ranks(2, START + textwrap.dedent(script))


def test_joining_and_failing_never_fork(failure):
    messages = failure("""
        os.register_at_fork(before=lambda: os.write(2, b"forked"))
        if RANK == 1:
            raise KeyError("early")
        import time; time.sleep(2.5); init()
    """)
    assert messages.count("KeyError: 'early'") == 1 and "forked" not in messages
