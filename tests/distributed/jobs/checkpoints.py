"""Saving on these ranks. `test_checkpoints.py` runs it on several counts in turn, over one folder."""

import resource
import sys
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
from harness import RANK, RANKS, alone, ar, close, held, noise, raises, run_checks, set_mode, trainer

import autopar
from autopar import Parameter, Tensor, dataset, nn, ops
from autopar.cli.training.checkpointer import Checkpointer, CheckpointError, saved_steps
from autopar.common import _private_copy
from autopar.common.stored import map_safetensors
from autopar.train._storage.participants import Participants

ROOT = Path(sys.argv[1])
HERE = ROOT / f"by-{RANKS}"
X, Y = noise(4, 2), noise(4, 6, seed=1)


class Fused(nn.Cell):
    """One weight, which the model cuts into two halves."""

    def __init__(self, values=None, cut=(RANKS, 1)):
        super().__init__()
        self.weight = Parameter(ar(12, 2) if values is None else values)
        self.product = ops.MatMul(transpose_b=True).shard(((1, cut[1]), cut))

    def construct(self, x):
        gate, value = ops.split(self.product(x, self.weight), 6, 1)
        return ops.dropout(ops.tanh(gate / 20) * value, 0.25)


class WithoutLast(nn.Cell):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def construct(self, *inputs):
        return self.step(*inputs[:-1])


def trained(steps=1, **options):
    step = trainer(Fused(**options))
    for _ in range(steps):
        step(X, Y)
    return step


def state(step):
    return tuple(parameter.asnumpy() for parameter in step.get_parameters())


def same(got, expected):
    close(got, expected, 0)


def barrier():
    Participants("waits", RANKS).all_gather_object(None)


def check_each_rank_writes_its_part_and_nothing_is_gathered():
    step = trained()
    ops.rand(1, seed=1 + RANK)  # so the ranks have different streams
    assert held(step.weights[0]) == (12 // RANKS, 2)
    with mock.patch("autopar.engine.runtime.shards.transfer", None):
        autopar.save_checkpoint(step, HERE / "fused", append_dict={"random_op": 0, "rank": RANK})
    (own,) = (HERE / "fused").glob(f"*-{RANK}.safetensors")
    same(map_safetensors(own)["weight"], np.split(step.weights[0].asnumpy(), RANKS)[RANK])
    assert int(autopar.load_checkpoint(HERE / "fused")["rank"]) == 0
    for suffix in (".ckpt", ".safetensors"):
        autopar.save_checkpoint(step, HERE / f"fused{suffix}")
        same(autopar.load_checkpoint(HERE / f"fused{suffix}")["moment2.weight"], step.optimizer.moment2[0])


def check_what_any_rank_count_saved_goes_on_under_any_plan():
    after_one, after_two = (alone(lambda steps: state(trained(steps)), steps) for steps in (1, 2))
    for cut in dict.fromkeys([(RANKS, 1), (1, RANKS)]):
        set_mode(full_batch=True)
        step = trained(0, values=noise(12, 2), cut=cut)
        for saved in sorted(ROOT.glob("by-*/fused")):  # the first before compiling, and the others after
            autopar.load_checkpoint(saved, step)
            close(state(step), after_one)
            step(X, Y)
            close(state(step), after_two)


def check_a_model_goes_on_with_other_shards_and_notices_other_data():
    def train(shift=0, resumed=None, callbacks=None):
        set_mode()
        step = WithoutLast(trainer(network := nn.Dense(2, 6), nn.SGD))
        columns = noise(11, 2) + shift * (np.arange(11) == 4)[:, None], noise(11, 6, seed=1), ar(11)
        data = dataset.NumpySlicesDataset(columns, ["x", "y", "z"], num_shards=RANKS, shard_id=RANK)
        data = data.map(lambda z: z + np.random.rand(), "z").map(np.float32, "x").batch(6 // RANKS)
        if resumed:
            autopar.load_checkpoint(ROOT / "dealt" / resumed, step)
        autopar.Model(step).train(2, data, callbacks, initial_epoch=int(resumed[2]) if resumed else 0)
        return network.weight.asnumpy()

    is_first = RANKS == 2
    expected = train(callbacks=autopar.ModelCheckpoint("p", ROOT / "dealt") if is_first else None)
    for name in ("p-1_2.ckpt", "p-2_1.ckpt"):
        close(train(resumed=name), expected)
        with raises(ValueError, "other data"):
            train(1, name)


def check_one_file_is_gathered_a_tensor_at_a_time_and_only_by_its_writer():
    net = Fused(ar(12, 4096))
    net(noise(4, 4096))
    copies, size = {f"copy{number}": net.weight for number in range(12)}, net.weight.nbytes
    for name in ("copies.ckpt", "copies.safetensors"):
        tracemalloc.start()
        autopar.save_checkpoint(copies, HERE / name)
        assert tracemalloc.get_traced_memory()[1] < size * (0.5 if RANK else 3.5)
        tracemalloc.stop()


def check_pipeline_stages_save_in_every_format_and_load_without_stages():
    set_mode(full_batch=True, pipeline_stages=RANKS)
    net = nn.SequentialCell([nn.Dense(6, 6) for _ in range(RANKS)])
    for stage, layer in enumerate(net):
        layer.pipeline_stage = stage
    step = trainer(net)
    step(Y, Y)
    assert [0 not in held(layer.weight) for layer in net] == [stage == RANK for stage in range(RANKS)]
    expected, names = state(step), ("staged", "staged.ckpt", "staged.safetensors")
    for name in names:
        autopar.save_checkpoint(step, HERE / name)
    set_mode("stand_alone")
    for name in names:
        loaded = autopar.load_checkpoint(HERE / name)
        same(tuple(loaded[parameter.name] for parameter in step.get_parameters()), expected)


def check_a_rank_saves_to_a_file_of_its_own_if_it_names_one():
    step = trained()
    autopar.save_checkpoint(step, HERE / f"rank-{RANK}" / "net.ckpt")
    same(autopar.load_checkpoint(HERE / f"rank-{RANK}" / "net.ckpt")["weight"], step.weights[0])
    if RANKS > 1:
        with raises(ValueError, "each must name the same"):
            autopar.save_checkpoint(step, HERE / f"rank-{RANK}" / "folder")
        with raises(ValueError, "different things"):
            autopar.save_checkpoint({f"w{RANK}": Tensor(1.0)}, HERE / "differs")


def check_one_full_disk_is_an_error_everywhere_and_harms_nothing():
    step = trained()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for name, full in [("kept", RANKS - 1), ("kept.ckpt", 0), ("kept.safetensors", 0)]:
        autopar.save_checkpoint(step, HERE / name)
        before, listing = step.weights[0].asnumpy(), sorted(HERE.rglob("*"))
        step(X, Y)
        if full == RANK:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        for target in (name, f"new-{name}"):
            with raises(OSError, "File too large" + f" (on rank {full})" * (RANKS > 1)):
                # The large tensor comes first, so the writer fails with gathers still to do.
                autopar.save_checkpoint([Parameter(ar(9000), "large"), *step.get_parameters()], HERE / target)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        barrier()
        assert sorted(HERE.rglob("*")) == listing
        same(autopar.load_checkpoint(HERE / name)["weight"], before)


def check_every_rank_names_a_damaged_shard():
    autopar.save_checkpoint(trained(), HERE / "damaged")
    shard = max((HERE / "damaged").glob("*.safetensors"))
    if RANK == 0:
        shard.write_bytes(shard.read_bytes()[:-1] + b"\x7f")
    barrier()
    with raises(ValueError, f"{shard} is damaged"):
        autopar.load_checkpoint(HERE / "damaged")


def check_replicas_may_all_save_or_just_one():
    set_mode("data_parallel")
    step = trainer(nn.Dense(2, 6))
    for turn in range(4):
        step(X + RANK, Y)
        for name in ("all", f"all-{turn}", "all.ckpt"):
            autopar.save_checkpoint(step, HERE / name)
            same(autopar.load_checkpoint(HERE / name)["weight"], step.weights[0])
    if RANK == RANKS - 1:
        autopar.save_checkpoint(step, HERE / "one")
        same(autopar.load_checkpoint(HERE / "one")["weight"], step.weights[0])


def check_layerwise_parallel_parameters_stay_each_ranks_own():
    set_mode("hybrid_parallel")
    mine = [Parameter(noise(2 + RANK, seed=RANK), "own", layerwise_parallel=True), Parameter(ar(3), "shared")]
    for name in ("hybrid", f"hybrid-{RANK}", f"hybrid-{RANK}.ckpt"):
        autopar.save_checkpoint(mine, HERE / name)
        loaded = autopar.load_checkpoint(HERE / name)
        assert sorted(loaded) == ["own", "shared"]
        same((loaded["own"], loaded["shared"]), tuple(mine))
    if RANKS > 1:
        with raises(ValueError, "layerwise_parallel"):
            autopar.save_checkpoint(mine, HERE / "hybrid.ckpt")


def check_model_checkpoint():
    step = trained(0)
    config = autopar.CheckpointConfig(0, save_checkpoint_seconds=1000, format="sharded")
    timed = autopar.ModelCheckpoint("timed", HERE / "model", config)
    counted = autopar.ModelCheckpoint("net", HERE / "model", autopar.CheckpointConfig(2, 0, 2))
    own = autopar.ModelCheckpoint(f"rank{RANK}", HERE / f"own-{RANK}", autopar.CheckpointConfig(9))
    autopar.Model(step).train(3, [(X, Y)] * 3, [timed, counted, own])
    assert [path.name for path in (HERE / f"own-{RANK}").iterdir()] == [f"rank{RANK}-3_3.ckpt"]
    barrier()
    assert sorted(path.name for path in (HERE / "model").iterdir()) == [
        "net-3_2.ckpt",
        "net-3_3.ckpt",
        "timed-3_3",
    ]
    same(autopar.load_checkpoint(timed.latest_ckpt_file_name)["weight"], step.weights[0])


def check_a_model_goes_on_within_an_epoch_of_uneven_shards():
    def train(rows=7, resumed=None, callbacks=None):
        set_mode()
        step = trained(0)
        columns = noise(rows, 2), noise(rows, 6, seed=1)
        data = dataset.NumpySlicesDataset(columns, ["x", "y"], num_shards=RANKS, shard_id=RANK).batch(1)
        if resumed:
            autopar.load_checkpoint(HERE / "uneven" / resumed, step)
        autopar.Model(step).train(2, data, callbacks, initial_epoch=int(resumed[2]) if resumed else 0)
        return state(step)

    undisturbed = train(callbacks=autopar.ModelCheckpoint("p", HERE / "uneven", autopar.CheckpointConfig(3)))
    for name in ("p-1_3.ckpt", "p-2_2.ckpt"):
        same(train(resumed=name), undisturbed)
    with raises(ValueError, "other data"):
        train(8, "p-2_2.ckpt")


def check_one_replica_saves_the_place_of_all():
    def train(shift=0, callbacks=None, resumed=None):
        def rows():
            for index in np.random.permutation(4):  # All ranks must draw one order.
                yield X[index] + shift * RANK, Y[index]

        set_mode("data_parallel")
        step = trainer(network := nn.Dense(2, 6), nn.SGD)
        if resumed:
            autopar.load_checkpoint(HERE / "replicas" / resumed, step)
        data = dataset.GeneratorDataset(rows, ["x", "y"], num_shards=RANKS, shard_id=RANK).batch(1)
        autopar.Model(step).train(3, data, callbacks, initial_epoch=2 if resumed else 0)
        return network.weight.asnumpy()

    undisturbed = train(callbacks=None if RANK else autopar.ModelCheckpoint("p", HERE / "replicas"))
    barrier()
    same(train(resumed="p-3_1.ckpt"), undisturbed)
    with raises(ValueError, "other data"):
        train(1, resumed="p-3_1.ckpt")


def check_the_ranks_of_a_host_share_one_copy_of_a_large_file():
    autopar.save_checkpoint({"a": ar(5)}, file := HERE / "large.ckpt")
    with mock.patch.multiple(_private_copy, _SHARED_BYTES=0, _TIMESTAMP_SECONDS=0):
        loaded = autopar.load_checkpoint(file)
    (copy,) = {word for word in Path("/proc/self/maps").read_text().split() if "autopar-loaded" in word}
    assert Participants("compares", RANKS).all_gather_object(copy) == [copy] * RANKS
    file.write_bytes(b"")
    same(loaded["a"], ar(5))
    del loaded
    assert not Path(copy).exists()


def check_a_run_goes_on_bit_for_bit_and_keeps_no_infinite_state():
    run, step = HERE / "run", trained(0)
    checkpoints = Checkpointer(run, step.get_parameters(), keep=2)
    assert checkpoints.restore() == 0
    for number in range(1, 4):
        step(X, Y)
        checkpoints.save(number)
    step(X, Y)
    undisturbed = state(step)
    step.weights[0].set_data(np.where(ar(12, 2) == 23, np.inf, 1))
    step(X, Y)
    with raises(CheckpointError, "no longer finite"):
        checkpoints.save(5)
    assert list(saved_steps(run)) == [2, 3]

    set_mode(full_batch=True)
    step = trained(0)
    assert Checkpointer(run, step.get_parameters(), keep=2).restore() == 3
    step(X, Y)
    same(state(step), undisturbed)
    with raises(CheckpointError, "another model"):
        Checkpointer(run, nn.Dense(2, 3).get_parameters(), keep=2).restore()


run_checks({name: globals()[name] for name in sys.argv[2:]} or globals())
