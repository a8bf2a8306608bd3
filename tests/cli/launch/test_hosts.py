import argparse

import pytest

from autopar.cli.errors import CommandError
from autopar.cli.launch.hosts import chosen_hosts
from autopar.cli.launch.mpiexec import launcher_for


@pytest.fixture
def placed(tmp_path):
    def place(text, ranks=None):
        (tmp_path / "hosts").write_bytes(text if isinstance(text, bytes) else text.encode())
        return list(chosen_hosts(argparse.Namespace(hosts=None, hostfile=tmp_path / "hosts"), ranks).items())

    return place


@pytest.mark.parametrize(
    "text",
    [
        "node-1:2\n10.0.0.2\n",
        "node-1 slots=2 max_slots=8\n10.0.0.2 slots=1",
        "node-1\nnode-1\n10.0.0.2\n",
        "\ufeff# the rack\r\n\r\n  Node-1 : 2  # the new one\r\n10.0.0.2\t\r\n",
        "node-1\t2\r10.0.0.2\xa01\r",
        "node-1:2, 10.0.0.2;",
    ],
)
def test_a_file_as_people_write_it(placed, text):
    assert placed(text) == [("node-1", 2), ("10.0.0.2", 1)]


def test_ranks_are_dealt_in_blocks_in_proportion_to_the_slots(placed):
    assert placed("a\nb", 5) == [("a", 3), ("b", 2)]
    assert placed("a:8\nb:4", 6) == [("a", 4), ("b", 2)]
    assert placed("a\nb\nc", 1) == [("a", 1)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\n-oProxyCommand=x", "hosts:2: '-oProxyCommand=x' isn't a host"),
        ("$(date)", "isn't a host"),
        ("10.0.0.1 node1", "isn't a host"),
        ("a,4", "'4' isn't a host"),
        ("a:0", "isn't a host"),
        ("node[01-04]", "scontrol show hostnames"),
        ("me@a", "ssh/config"),
        ("# none\n", "names no host"),
        ("a:1\nb:2", "3 slots, too few for 4 ranks"),
        ("a".encode("utf-16"), "isn't UTF-8"),
        pytest.param("a\n" * 600_000, "at most", id="huge"),
    ],
)
def test_what_isnt_a_list_of_hosts_is_refused(placed, text, message):
    with pytest.raises(CommandError, match=message):
        placed(text, 4)


@pytest.mark.parametrize(
    ("version", "flag"), [("mpiexec (Open MPI) 5.0.11", "--host"), ("HYDRA build", "-hosts")]
)
def test_the_launcher_is_the_one_beside_the_chosen_library(tmp_path, monkeypatch, version, flag):
    (tmp_path / "bin").mkdir()
    (mpiexec := tmp_path / "bin/mpiexec").write_text(f"#!/bin/sh\necho '{version}'")
    mpiexec.chmod(0o700)
    monkeypatch.setenv("MPI4PY_LIBMPI", str(tmp_path / "lib/libmpi.so"))
    words = launcher_for(3, {"a": 2, "b": 1})
    assert (words[0], words[-2:]) == (str(mpiexec), [flag, "a:2,b:1"])
    assert ("MPI4PY_LIBMPI" in words) == (flag == "--host")  # MPICH passes it on unasked
