import pytest
from msgspec.structs import replace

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


@pytest.mark.parametrize(("axis", "added"), [(0, 2 * 3 * 5e-6), (1, 2 * 7 * 1e-6)])
def test_an_all_reduce_goes_round_its_ring_twice(axis, added):
    whole = Sharding.replicated(Mesh((4, 8)), 1)
    (step,) = reshard_steps(whole.with_partial("sum", axis), whole)
    with_hops = replace(CLUSTER, link=Link(1, 100, 1), network=Link(30, 10, 5))
    assert step_seconds(step, WHOLE, with_hops) - step_seconds(step, WHOLE, CLUSTER) == pytest.approx(added)


def test_only_a_framework_that_packs_shards_pays_for_it():
    whole, type = Sharding.replicated(Mesh((8,)), 2), TensorType((1024, 1024), FLOAT32)
    rows, columns = (reshard_steps(whole.split(type.shape, axis, 0), whole)[0] for axis in (0, 1))
    unpacked = step_seconds(columns, type, replace(CLUSTER, packs_shards=False))
    assert step_seconds(rows, type, CLUSTER) == unpacked < step_seconds(columns, type, CLUSTER)
