import pytest

from tests.mpi import run_ranks

SCRIPT = "from autopar import log; log.info('a %d', 1); log.warning('b'); print(log.get_level())"


@pytest.mark.parametrize(("asked", "level", "shown"), [("", "2", "b\n"), ("1", "1", "a 1\nb\n")])
def test_the_environment_sets_the_level(asked, level, shown):
    result = run_ranks(None, SCRIPT, env={"GLOG_v": asked})
    assert (result.stdout.strip(), result.stderr) == (level, shown)
