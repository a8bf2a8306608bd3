"""Two hosts on this machine, joined by a link of a chosen speed. It takes Linux, root, `ip` and `tc`.

Each host is a set of namespaces: its own network, name and /dev/shm, with half of the cores. They touch
none of its interfaces, and vanish with their last process.

    with two_hosts(megabits=200) as hosts:
        subprocess.run([*hosts.enter(0), "autopar", "run", "--hosts", ",".join(hosts.names), "script.py"])
"""

import contextlib
import os
import shlex
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

INTERFACE = "link0"
_NAMES = ("10.213.0.1", "10.213.0.2")
_SPACES = ("--net", "--uts", "--ipc", "--mount")

# What a launcher takes for ssh. Like ssh, it gives the words to a shell, with a fresh environment and folder.
_SSH = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
case $1 in
    {names[0]}) holder={holders[0]} cores={cores[0]} ;;
    {names[1]}) holder={holders[1]} cores={cores[1]} ;;
    *) echo "ssh: Could not resolve hostname $1" >&2; exit 255 ;;
esac
shift
exec nsenter --target $holder {spaces} taskset -c $cores env -i PATH=/usr/bin:/bin HOME="$HOME" sh -c "$*"
"""


class NoHosts(Exception):
    """This machine, or this user, can't make them."""


@dataclass(frozen=True)
class Hosts:
    holders: list[int]
    """For each host, the process that keeps its namespaces."""
    ssh: Path
    names = _NAMES

    def enter(self, host):
        """The words that make a command run on a host, from where launchers reach the other as if by ssh."""
        agents = [f"{name}={self.ssh}" for name in ("HYDRA_LAUNCHER_EXEC", "PRTE_MCA_plm_ssh_agent")]
        return [
            "nsenter",
            "--target",
            str(self.holders[host]),
            *_SPACES,
            "--wd=.",
            "taskset",
            "-c",
            _halves()[host],
            "env",
            *agents,
        ]

    def bytes_sent(self):
        """Over the link so far, both ways together."""
        lines = Path(f"/proc/{self.holders[0]}/net/dev").read_text().splitlines()
        (counts,) = [line.partition(":")[2].split() for line in lines if INTERFACE in line]
        return int(counts[0]) + int(counts[8])

    def run(self, host, *commands):
        for command in commands:
            done = subprocess.run([*self.enter(host), *shlex.split(command)], capture_output=True, text=True)
            if done.returncode:
                raise NoHosts(f"{command}: {done.stderr.strip()}")


@contextlib.contextmanager
def two_hosts(megabits=None, shared_memory="1g"):
    """`megabits` a second go each way; with None, as many as the kernel can copy."""
    with contextlib.ExitStack() as stack:
        holders = [stack.enter_context(_holder()) for _ in _NAMES]
        ssh = Path(stack.enter_context(tempfile.TemporaryDirectory()), "ssh")
        ssh.write_text(_SSH.format(names=_NAMES, holders=holders, spaces=" ".join(_SPACES), cores=_halves()))
        ssh.chmod(0o700)
        hosts = Hosts(holders, ssh)
        hosts.run(0, f"ip link add {INTERFACE} type veth peer name {INTERFACE} netns {holders[1]}")
        for host, name in enumerate(_NAMES):
            hosts.run(
                host,
                f"hostname {name}",
                "mount -t sysfs sysfs /sys",  # where MPI looks for interfaces
                f"mount -t tmpfs -o size={shared_memory} tmpfs /dev/shm",
                f"ip address add {name}/30 dev {INTERFACE}",
                f"ip link set {INTERFACE} up",
                "ip link set lo up",
            )
            if megabits:
                # A wire can't save up while it is idle, so the bucket holds only a quarter of a millisecond.
                shaping = f"tbf rate {megabits}mbit burst {max(8192, 32 * megabits)} limit 8mb"
                hosts.run(host, f"tc qdisc add dev {INTERFACE} root {shaping}")
        for host in range(len(_NAMES)):  # The kernel takes up to a second to call the link up.
            hosts.run(
                host,
                f"timeout 30 sh -c 'until grep -q up /sys/class/net/{INTERFACE}/operstate; do sleep 0.1; done'",
            )
        yield hosts


def _halves():
    cores = list(map(str, sorted(os.sched_getaffinity(0))))
    half = max(1, len(cores) // 2)
    return [",".join(cores[:half]), ",".join(cores[-half:])]


@contextlib.contextmanager
def _holder():
    """It ends when its input does, so also if this process is killed."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    try:
        process = subprocess.Popen(["unshare", *_SPACES, "sh", "-c", "echo ready; exec cat"], **pipes)
    except OSError as error:
        raise NoHosts(str(error)) from None
    with process:
        if not process.stdout.readline():  # Only now is it safe to enter: until then they were the machine's.
            raise NoHosts(process.stderr.read().decode().strip())
        yield process.pid
