import numpy as np
import pytest

from autopar.engine.sharding.sharding import Mesh, Sharding, batch_sharding


@pytest.mark.parametrize(("size", "block_size", "devices"), [(7, 1, 3), (2, 1, 4), (25088, 49, 3), (0, 1, 2)])
def test_blocks_are_distributed_as_by_array_split(size, block_size, devices):
    sharding = Sharding.replicated(Mesh((devices,)), 2).split((5, size), 1, block_size=block_size)
    for rank, part in enumerate(np.array_split(np.arange(size).reshape(-1, block_size), devices)):
        assert list(map(list, sharding.region((5, size), rank))) == [list(range(5)), part.ravel().tolist()]


def test_two_axes_shard_one_dimension_in_turn():
    mesh = Mesh((2, 3))
    sharding = Sharding.replicated(mesh, 1).split((11,), 0, axis=1).split((11,), 0, axis=0)
    parts = [np.array_split(third, 2) for third in np.array_split(np.arange(11), 3)]
    assert [list(sharding.region((11,), rank)[0]) for rank in range(6)] == [
        parts[column][row].tolist() for row in range(2) for column in range(3)
    ]
    assert (sharding.slices, mesh.group(4, 0), mesh.group(4, 1)) == ((6,), (1, 4), (3, 4, 5))


def test_shardings_with_the_same_shards_are_equal():
    assert Sharding.replicated(Mesh((8,)), 1).split((25088,), 0, block_size=49) == batch_sharding((25088,), 8)
    assert batch_sharding((4,), 1).is_replicated
    assert batch_sharding((), 4).is_replicated


def test_a_sharding_carries_over_to_a_finer_mesh():
    shape, finer = (9, 12), Mesh((2, 2, 3))
    sharding = Sharding.replicated(Mesh((4, 3)), 2).split(shape, 0, axis=1).split(shape, 1, axis=0)
    assert all(
        sharding.on(finer, shape).region(shape, rank) == sharding.region(shape, rank) for rank in range(12)
    )
    assert sharding.on(Mesh((3, 4)), shape) is None
