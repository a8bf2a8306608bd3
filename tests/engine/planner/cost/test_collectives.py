import pytest

from autopar.engine.ir.types import FLOAT32, TensorType
from autopar.engine.planner.cost.collectives import step_seconds
from autopar.engine.sharding.cluster import Cluster, Link
from autopar.engine.sharding.reshard import reshard_steps
from autopar.engine.sharding.sharding import Mesh, Sharding

CLUSTER = Cluster(link=Link(1, 100), network=Link(30, 10), devices_per_host=8)
WHOLE = TensorType((1 << 20,), FLOAT32)


@pytest.mark.parametrize(
    ("shape", "axis", "hosts"),
    [((4, 8), 1, 1), ((4, 8), 0, 4), ((32,), 0, 4), ((16, 2), 0, 4), ((2, 16), 1, 2)],
)
def test_a_gather_crosses_between_hosts_only_with_what_they_lack(shape, axis, hosts):
    whole, ranks = Sharding.replicated(Mesh(shape), 1), shape[axis]
    (step,) = reshard_steps(whole.split(WHOLE.shape, 0, axis), whole)
    neighbours = ranks // hosts
    between, within = (hosts - 1) / hosts / neighbours, (neighbours - 1) / neighbours
    expected = (30e-6 if hosts > 1 else 1e-6) + WHOLE.nbytes * (between / 10e9 + within / 100e9)
    assert step_seconds(step, WHOLE, CLUSTER) == pytest.approx(expected)
