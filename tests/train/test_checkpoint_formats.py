"""The fixtures hold the same values. MindSpore 2.10 wrote the `.ckpt` files, and two ranks the folder."""

import json
import os
import random
import shutil
import sys
import tracemalloc
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import autopar
from autopar import load_checkpoint, nn, save_checkpoint
from autopar.engine.plan_file import contents as plan_file
from autopar.engine.util.toml import SettingsError
from autopar.train._storage import ckpt, manifest

FIXTURES = Path(__file__).with_name("fixtures")
CKPT = FIXTURES / "mindspore-2.10.ckpt"
VALUES = {
    "matrix": np.arange(6, dtype=np.float32).reshape(2, 3),
    "half": np.array([1.5, -2], ml_dtypes.bfloat16),
    "flags": np.array([True, False]),
    "epoch": np.array(3),
    "note": "héllo",
}
NAMES = ("net", "net.ckpt", "net.safetensors")


def assert_holds(path, expected):
    loaded = load_checkpoint(path)
    assert loaded.keys() == expected.keys()
    for name, value in loaded.items():
        np.testing.assert_array_equal(np.asarray(value), np.asarray(expected[name]), strict=True)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURES / "checkpoint-v1", tmp_path / "net")


@pytest.mark.parametrize(
    "name",
    [
        *("checkpoint-v1", f"checkpoint-v1/{manifest.NAME}", "checkpoint-v2"),
        *("mindspore-2.10.ckpt", "ckpt-v0.ckpt", "ckpt-v1.ckpt"),
        *("mindspore-2.10.safetensors", "safetensors-v0.safetensors", "safetensors-v1.safetensors"),
    ],
)
def test_stored_files_open(name):
    """Version 0 is that of the files that state none."""
    lacking = ["note"] * name.endswith("safetensors") + ["half"] * (name == "mindspore-2.10.safetensors")
    assert_holds(FIXTURES / name, {key: value for key, value in VALUES.items() if key not in lacking})


def files_of(path):
    return [path] if path.is_file() else sorted(path.iterdir())


@pytest.mark.parametrize("name", NAMES)
def test_any_flipped_bit_and_any_cut_is_refused(tmp_path, name):
    rng = random.Random(name)
    save_checkpoint({"a": VALUES["matrix"], "b": 3}, tmp_path / name)
    for file in files_of(tmp_path / name):
        whole = file.read_bytes()
        for at in range(len(whole.removesuffix(b"\n"))):
            flipped = whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :]
            for damaged in (flipped, whole[:at]):
                file.write_bytes(damaged)
                with pytest.raises(ValueError, match=str(tmp_path)):
                    load_checkpoint(tmp_path / name)
        file.write_bytes(whole)


@pytest.mark.parametrize("name", NAMES)
def test_what_was_loaded_outlasts_its_files_being_rewritten(tmp_path, name):
    save_checkpoint({"weight": VALUES["matrix"]}, tmp_path / name)
    loaded = load_checkpoint(tmp_path / name, net := nn.Dense(3, 2, has_bias=False))
    for kept, tensor in [(1, net.weight), (0, loaded["weight"])]:
        for file in files_of(tmp_path / name):
            file.write_bytes(bytes(file.stat().st_size * kept))
        np.testing.assert_equal(tensor.asnumpy(), VALUES["matrix"])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_values_that_are_no_longer_finite_replace_no_checkpoint(tmp_path, name, bad):
    for weight in (1.0, 2.0):
        save_checkpoint(
            {"w": weight, "mask": -np.inf}, tmp_path / name, append_dict={"best": bad if weight > 1 else 0}
        )
    with pytest.raises(ValueError, match="'w' is no longer finite"):
        save_checkpoint({"w": bad, "mask": -np.inf}, tmp_path / name)
    assert float(load_checkpoint(tmp_path / name)["w"]) == 2
    save_checkpoint({"w": bad}, tmp_path / f"new-{name}")
    np.testing.assert_equal(float(load_checkpoint(tmp_path / f"new-{name}")["w"]), bad)


def test_mindspores_checksum_of_a_safetensors_file_is_tested(tmp_path):
    whole = (FIXTURES / "mindspore-2.10.safetensors").read_bytes()
    (tmp_path / "net.safetensors").write_bytes(whole.replace(b"\x00\x00\x80?", b"\x00\x00\x81?"))
    with pytest.raises(ValueError, match="checksum is wrong"):
        load_checkpoint(tmp_path / "net.safetensors")


def test_a_ckpt_file_has_byte_for_byte_mindspores_entries(tmp_path):
    save_checkpoint(VALUES, tmp_path / "net.ckpt")
    body = b"z\x0eautopar ckpt 1" + CKPT.read_bytes()[:-17]
    assert (tmp_path / "net.ckpt").read_bytes() == body + b"crc_num" + zlib.crc32(body).to_bytes(10)


def test_training_goes_on_from_mindspores_adam(tmp_path):
    """MindSpore saved after three steps on these values, and these were its weights two steps later."""
    rng = np.random.default_rng(0)
    _, x, y = (rng.standard_normal(shape).astype(np.float32) for shape in [(3, 2), (4, 2), (4, 3)])
    expected = [[-0.31720528, -0.40793493], [0.15351994, -0.37451065], [-0.13039084, -0.1391312]]
    theirs = load_checkpoint(FIXTURES / "mindspore-2.10-adam.ckpt")
    as_in_version_1 = {name: value for name, value in theirs.items() if name != "global_step"}
    for saved in (theirs, as_in_version_1):
        net = nn.Dense(2, 3)
        step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), nn.Adam(net.trainable_params()))
        assert autopar.load_param_into_net(step, saved) == ([], ["epoch", "note"])
        save_checkpoint(step, tmp_path / "ours.ckpt")
        ours = load_checkpoint(tmp_path / "ours.ckpt")
        for name in theirs.keys() - {"epoch", "note"}:
            np.testing.assert_allclose(ours[name].asnumpy(), theirs[name].asnumpy(), 1e-6, strict=True)
        step(x, y), step(x, y)
        np.testing.assert_allclose(net.weight.asnumpy(), expected, atol=1e-5)


def test_the_safetensors_library_reads_what_is_written(tmp_path):
    arrays = {name: value for name, value in VALUES.items() if name != "note"}
    save_checkpoint(arrays, tmp_path / "net", format="safetensors")
    np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "net.safetensors"), arrays)


@pytest.mark.parametrize("name", NAMES)
def test_every_dtype_and_odd_shape_comes_back(tmp_path, name, monkeypatch):
    monkeypatch.setattr(ckpt, "_ENTRY_BYTES", 20)  # so that tensors are cut into several entries
    types = [type for type in (autopar.bool_, *autopar.dtype.number_type) if type is not autopar.complex128]
    values = {
        f"{type}/{shape} é": np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(type.dtype).T
        for type in types
        for shape in [(), (0,), (2, 0), (1,), (3, 5)]
    }
    save_checkpoint(values, tmp_path / name)
    assert_holds(tmp_path / name, values)


def test_mindspore_1_scalars_and_packed_dimensions(tmp_path):
    scalar = b"\n\x16\n\x01s\x12\x11\x08\x00\x12\x07Float32\x1a\x04\x00\x00\xc0?"
    packed = b"\n\x13\n\x01p\x12\x0e\n\x02\x02\x01\x12\x04Int8\x1a\x02\x05\x06"
    (tmp_path / "old.ckpt").write_bytes(scalar + packed)
    assert_holds(tmp_path / "old", {"s": np.float32(1.5), "p": np.array([[5], [6]], np.int8)})


@pytest.mark.parametrize("name", NAMES)
def test_a_kill_at_any_moment_leaves_the_old_checkpoint_or_the_new(tmp_path, name):
    """What a kill would leave is copied before each call into the system, and at the end."""
    live, copies = tmp_path / "live", []
    live.mkdir()

    def copy(frame, event, function):
        if event == "c_call" and function.__name__ in calls:
            copies.append(shutil.copytree(live, tmp_path / str(len(copies))))

    calls = {"open", "write", "flush", "fsync", "mkdir", "rename", "replace", "unlink", "rmdir"}
    sys.setprofile(copy)
    try:
        for version in (1, 2):
            save_checkpoint({"a": np.full(5000, version), "b": version}, live / name)
    finally:
        sys.setprofile(None)
    seen = []
    for left in [*copies, live]:
        seen.append(int(load_checkpoint(left / name)["b"]) if (left / name).exists() else 0)
        if seen[-1]:
            assert_holds(left / name, {"a": np.full(5000, seen[-1]), "b": seen[-1]})
        save_checkpoint({"c": 3}, left / name)  # which clears away what the kill left
        assert len(list(left.rglob("*"))) == (3 if name == "net" else 1)
    assert seen == sorted(seen) and set(seen) == {0, 1, 2}


@pytest.mark.parametrize(
    ("harm", "said"),
    [
        (Path.unlink, "is missing"),
        (lambda shard: os.truncate(shard, 50), "is cut short: it has 50 bytes"),
        (lambda shard: shard.write_bytes(shard.read_bytes()[:-1] + b"\x01"), "is damaged: its checksum"),
        (lambda shard: shard.symlink_to(shard.rename(shard.parents[1] / "outside")), "is a link out of its"),
    ],
)
def test_a_harmed_shard_is_named(folder, harm, said):
    harm(shard := max(folder.glob("*.safetensors")))
    with pytest.raises(ValueError, match=f"{shard} {said}"):
        load_checkpoint(folder)


def edit_manifest(folder, edit):
    table = json.loads((folder / manifest.NAME).read_bytes())
    edit(table)
    (folder / manifest.NAME).write_text(json.dumps(table))


@pytest.mark.parametrize("form", ["../{}", "{parent}/{}", "inner/../../{}"])
def test_no_path_in_a_manifest_leaves_its_folder(folder, form):
    outside = Path(shutil.copy(min(folder.glob("*.safetensors")), folder.parent))
    edit_manifest(
        folder, lambda table: table["files"][0].update(name=form.format(outside.name, parent=folder.parent))
    )
    with pytest.raises(ValueError, match=r"is damaged.*files\[0\]\.name"):
        load_checkpoint(folder)
    save_checkpoint({"a": 1}, folder)
    assert outside.exists()


def test_a_newer_or_oversized_manifest_is_refused(folder):
    edit_manifest(folder, lambda table: table.update(version=3, files=None))
    with pytest.raises(ValueError, match="version 3 is newer"):
        load_checkpoint(folder)
    os.truncate(folder / manifest.NAME, manifest.SIZE_LIMIT + 1)
    with pytest.raises(ValueError, match="at most 67,108,864 bytes"):
        load_checkpoint(folder)


def with_bytes_changed(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        place = rng.randrange(len(data))
        inserted = rng.choice(
            [b"", rng.randbytes(1), b"\xff" * 8 + b"\x7f", data[rng.randrange(len(data)) :][:9]]
        )
        data[place : place + rng.choice([0, 1, 1, 1, 7])] = inserted
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.1 else data)


def with_item_changed(data, rng):
    table, slots = json.loads(data), []
    for node in (pending := [table]):
        keys = list(node) if isinstance(node, dict) else range(len(node))
        slots += [(node, key) for key in keys]
        pending += [node[key] for key in keys if isinstance(node[key], dict | list)]
    node, key = rng.choice(slots)
    odd = [
        None,
        -1,
        0,
        1,
        2,
        2**40,
        10**30,
        1e400,
        "",
        "text",
        [],
        {},
        [0] * 100,
        [[0, 2**40]] * 70,
        [2**31] * 2,
    ]
    node[key] = rng.choice(odd)
    if rng.random() < 0.1:
        del node[key]
    return json.dumps(table).encode()


def fuzz(file, changes, load, error):
    """Each changed file loads, or is refused by name; and none takes much memory."""
    rng, original, refused = random.Random(0), file.read_bytes(), 0
    tracemalloc.start()
    try:
        for turn in range(500):
            file.write_bytes(changes[turn % len(changes)](original, rng))
            try:
                load()
            except error as refusal:
                assert str(file.parent) in str(refusal)
                refused += 1
        assert tracemalloc.get_traced_memory()[1] < 2 * plan_file.SIZE_LIMIT
    finally:
        tracemalloc.stop()
    assert refused > 250


def test_fuzzed_ckpt_files(tmp_path):
    (file := tmp_path / "net.ckpt").write_bytes(CKPT.read_bytes()[:-17])  # without a checksum to stop at
    fuzz(
        file, [with_bytes_changed], lambda: list(map(np.asarray, load_checkpoint(file).values())), ValueError
    )


def test_fuzzed_manifests_give_the_right_values_or_none(folder):
    changes = [with_bytes_changed, with_item_changed]
    fuzz(folder / manifest.NAME, changes, lambda: assert_holds(folder, VALUES), ValueError)


def test_fuzzed_plan_files(tmp_path):
    file = Path(shutil.copy(FIXTURES.parents[1] / "parallel/fixtures/plan-v1.json", tmp_path))

    def load():
        for parameter in plan_file.read(file).parameters.values():
            parameter.sharding()

    fuzz(file, [with_bytes_changed, with_item_changed], load, SettingsError)


def test_a_ckpt_checksum_is_tested(tmp_path):
    (tmp_path / "net.ckpt").write_bytes(CKPT.read_bytes().replace(b"\x00\x00\x80?", b"\x00\x00\x81?"))
    with pytest.raises(ValueError, match="checksum is wrong"):
        load_checkpoint(tmp_path / "net.ckpt")
    (tmp_path / "net.ckpt").write_bytes(CKPT.read_bytes()[:-17])
    with pytest.raises(ValueError, match="has no checksum"):
        load_checkpoint(tmp_path / "net.ckpt", crc_check=True)
