import pytest

from autopar import context
from autopar.engine.distributed.watchdog.hang_detection import TIMEOUT, Status, blocking_ranks, deadlocked

ALL = range(3)


def waits(seconds, awaited, is_barrier=False):
    return Status(seconds, "", awaited, is_barrier)


@pytest.mark.parametrize(
    ("statuses", "culprits", "is_deadlock"),
    [
        ([waits(99, ALL), waits(99, ALL), Status(99, "")], [2], False),
        ([waits(99, ALL), waits(99, ALL), Status(0, "")], [], False),  # it plans, or saves
        ([waits(99, ALL), Status(99, ""), Status(0, "")], [1], False),
        ([waits(99, [1]), waits(99, [2]), Status(99, "")], [2], False),  # the last of a chain
        ([waits(99, [1]), Status(0, ""), Status(99, "")], [], False),  # nobody needs the idle one
        ([waits(1, ALL), Status(99, ""), Status(99, "")], [], False),  # all were busy until just now
        ([waits(99, ALL), waits(99, ALL), waits(1, ALL)], [], False),
        ([waits(99, [1]), waits(99, [0]), Status(0, "")], [], True),
        ([waits(9, [1]), waits(9, [2]), waits(9, [0])], [], False),  # a slow link may explain it
        ([waits(9, [1], True), waits(9, [2], True), waits(9, [0], True)], [], True),
        ([waits(9, [1], True), waits(9, [2], True), Status(0, "")], [], False),
        ([waits(9, ALL, True)] * 3, [], False),
        ([waits(99, ALL, True)] * 3, [], True),
    ],
)
def test_verdict_after_a_minute(statuses, culprits, is_deadlock):
    statuses = dict(enumerate(statuses))
    assert (blocking_ranks(statuses, 60), deadlocked(statuses, 60)) == (culprits, is_deadlock)


def test_the_key_overrules_the_environment_until_it_is_reset(monkeypatch):
    monkeypatch.delenv("AUTOPAR_TIMEOUT", raising=False)
    assert TIMEOUT.seconds == 1800
    monkeypatch.setenv("AUTOPAR_TIMEOUT", "7.5")
    context.set_auto_parallel_context(timeout=3)
    assert TIMEOUT.seconds == context.get_auto_parallel_context("timeout") == 3
    context.reset_auto_parallel_context()
    assert TIMEOUT.seconds == 7.5


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), "60", True, None])
def test_a_bad_timeout_is_refused(timeout):
    with pytest.raises((ValueError, TypeError), match="timeout"):
        context.set_auto_parallel_context(timeout=timeout)
