import json
import os
import re
import signal
import textwrap

import pytest

from autopar.cli.launch.rank_entry import in_hardware_order, share
from tests.cli.helpers import ROOT, autopar, finish, processes_naming, start, wait_until


@pytest.fixture
def script(tmp_path):
    def write(source, name="my script.py"):
        (tmp_path / name).write_text(textwrap.dedent(source))
        return tmp_path / name

    return write


@pytest.mark.parametrize("ranks", [1, 2])
def test_arguments_arrive_untouched(script, ranks):
    echo = script("import json, os, sys; os.write(1, json.dumps(sys.argv[1:]).encode() + b'\\n')")
    args = ["--", "-n", "3", ":", "", "two words", "$HOME;*", "a\nb", "--help", "--as-mindspore", "-m", "é"]
    out, _ = autopar("run", "-n", ranks, echo, *args)
    assert [json.loads(line) for line in out.splitlines()] == [args] * ranks


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_exit_status_is_passed_on(script, ranks):
    autopar("run", "-n", ranks, script("raise SystemExit(7)"), status=7)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux binds ranks to cores")
@pytest.mark.parametrize("ranks", [2, 5])
def test_ranks_form_one_job_and_share_the_cores(script, ranks, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    report = script("""
        import json, os
        from mpi4py import MPI
        seen = [MPI.COMM_WORLD.size, sorted(os.sched_getaffinity(0)), int(os.environ["OMP_NUM_THREADS"])]
        os.write(1, json.dumps(seen).encode() + b"\\n")
    """)
    out, _ = autopar("run", "-n", ranks, report)
    sizes, cores, threads = zip(*map(json.loads, out.splitlines()), strict=True)
    each = len(os.sched_getaffinity(0)) // ranks
    assert sizes == (ranks,) * ranks
    assert threads == (max(each, 1),) * ranks
    assert len(set().union(*cores)) == (each * ranks or len(os.sched_getaffinity(0)))
    assert {len(mine) for mine in cores} == {each or len(os.sched_getaffinity(0))}


def test_a_syntax_error_is_shown_once(script):
    _, err = autopar("run", "-n", 3, script("x = 1\ndef f(:\n"), status=1)
    assert err.count("SyntaxError") == 1 and 'my script.py", line 2' in err


def test_shares_are_equal():
    assert [share([0, 2, 4, 6, 8], rank, 2) for rank in range(2)] == [([0, 2], 2), ([4, 6], 2)]
    assert share([0, 1], 2, 3) == ([0, 1], 1)


def test_a_rank_gets_whole_cores_of_one_socket(tmp_path):
    for cpu in range(8):  # two sockets, numbered in turn, of two cores with two threads
        topology = tmp_path / f"cpu{cpu}/topology"
        topology.mkdir(parents=True)
        (topology / "physical_package_id").write_text(f"{cpu % 2}\n")
        (topology / "core_id").write_text(f"{cpu // 2 % 2}\n")
    assert in_hardware_order(range(8), tmp_path) == [0, 4, 2, 6, 1, 5, 3, 7]
    assert in_hardware_order({3, 1}, tmp_path / "absent") == [1, 3]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_rank_outlives_the_command(script, number):
    sleeper = script("import os, time; os.write(1, b'up\\n'); time.sleep(600)")
    command = start("run", "-n", 2, sleeper)
    assert [command.stdout.readline() for _ in range(2)] == ["up\n"] * 2
    command.send_signal(number)
    finish(command, -number if number == signal.SIGKILL else 128 + number)
    wait_until(lambda: not processes_naming(sleeper), 10)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "give a script"),
        (["absent.py"], "there is no script absent.py"),
        (["-n", "0", "x.py"], "from 1 to 4096"),
    ],
)
def test_bad_arguments_are_refused(args, message):
    assert message in autopar("run", *args, status=2)[1]


def test_the_alias_gives_the_same_modules_even_beside_mindspore(script, tmp_path):
    (tmp_path / "installed/mindspore").mkdir(parents=True)
    script("raise SystemExit('the real one')", "installed/mindspore/__init__.py")
    user = script("""
        import subprocess, sys
        import mindspore.nn.layer.basic as basic
        from mindspore.models.gpt import GPT
        from mindspore.common.initializer import initializer
        from mindspore.nn.probability.distribution._utils.utils import check_prob
        import mindspore as ms, mindspore.numpy, autopar

        assert ms is autopar and basic is autopar.nn.layer.basic and GPT is autopar.models.GPT
        assert basic.__spec__.name == "autopar.nn.layer.basic"
        aliases = [name for name in sys.modules if name.startswith("mindspore")]
        assert all(sys.modules[name] is sys.modules["autopar" + name[9:]] for name in aliases)
        assert "mpi4py.MPI" not in sys.modules and ms.__version__ == "2.10.0"
        subprocess.run([sys.executable, "-c", "from mindspore import Tensor"], check=True)
        for lacking in ["check_prob(1)", "import mindspore.nope", "ms.context.nope", "from mindspore.ops import Nope"]:
            try:
                exec(lacking)
            except (ImportError, AttributeError, NotImplementedError) as error:
                print(error)
    """)
    path = os.pathsep.join([str(tmp_path / "installed"), str(ROOT)])
    out, _ = autopar("run", "--as-mindspore", user, env={"PYTHONPATH": path})
    assert out.count("autopar does not implement") == 3 and "'Nope' from 'autopar.ops'" in out


def test_a_module_runs_in_place_of_a_script(script, tmp_path):
    source = "from mindspore import Tensor\ndef test_sum(): assert Tensor([1, 2]).sum() == 3"
    script(source, "test_theirs.py")
    out, _ = autopar("run", "--as-mindspore", "-m", "pytest", "-q", "-m", "not slow", cwd=tmp_path)
    assert "1 passed" in out


def test_a_killed_rank_is_named_and_nothing_is_left(script):
    job = script("""
        import os, subprocess, sys, time
        from mpi4py import MPI
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)", __file__])
        print(*{line.split()[5] for line in open("/proc/self/maps") if "/dev/shm/mpich" in line}, flush=True)
        MPI.COMM_WORLD.Barrier()
        if MPI.COMM_WORLD.rank == 1:
            os.kill(os.getpid(), 9)
        time.sleep(600)
    """)
    command = start("run", "-n", 2, job)
    out, err = command.communicate(timeout=120)
    assert command.returncode and re.search(r"rank 1 \(process \d+ on .*\) was killed by SIGKILL", err)
    wait_until(lambda: not processes_naming(job), 10)
    files = re.findall(r"/dev/shm/\w+", out)
    assert files and not any(map(os.path.exists, files))
