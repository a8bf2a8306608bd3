from pathlib import Path

import pytest

from autopar.engine.planner.search.search import search
from autopar.engine.sharding.cluster import (
    Cluster,
    Device,
    Link,
    MatmulRates,
    Overlap,
    load_cluster,
    parse_bytes,
)
from autopar.engine.util.toml import SettingsError
from tests.engine.planner.search.test_search import mlp_step, slices

FIXTURE = Path(__file__).parent / "fixtures" / "cluster-v1.toml"
VERSION_1 = Cluster(Device(1000, 200.5), Link(5, 25))


def test_version_1_opens_with_the_cpu_kernel_model():
    assert load_cluster(FIXTURE) == VERSION_1 and VERSION_1.device.kernels == "cpu"


def test_version_2_opens():
    rates = MatmulRates(bfloat16=8000, float16=9000, float64=30)
    device = Device(1000, 200.5, kernels="gpu", matmul_gflops=rates, launch_microseconds=4)
    assert load_cluster(FIXTURE.with_name("cluster-v2.toml")) == Cluster(device, Link(5, 25))


def test_version_3_opens():
    found = load_cluster(FIXTURE.with_name("cluster-v3.toml"))
    device = found.device
    assert (device.name, device.memory_bytes, device.peak_gflops.bfloat16) == ("Mine", 9 << 30, 10_000)
    assert (device.dispatch_microseconds, device.exposed_traffic, device.matmul_gflops.tfloat32) == (
        20,
        0.5,
        4000,
    )
    assert found.overlap == Overlap(0.1, 0.2, 0.3, outside_loop=True)
    assert (found.packs_shards, found.link.hop_microseconds, device.activation_overhead) == (False, 2, 0.25)


def test_a_key_of_the_other_kernel_model_is_refused(tmp_path):
    (tmp_path / "c.toml").write_text("version = 2\ndevice.matmul_gflops.bfloat16 = 9000")
    with pytest.raises(ValueError, match=r'matmul_gflops needs device\.kernels = "gpu"'):
        load_cluster(tmp_path / "c.toml")


def test_a_file_saved_on_windows_opens(tmp_path):
    (tmp_path / "c.toml").write_bytes(FIXTURE.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_cluster(tmp_path / "c.toml") == VERSION_1


def test_the_bundled_files_open_and_one_is_the_default():
    found = {
        path.stem: load_cluster(path) for path in (Path(__file__).parents[3] / "configs/clusters").iterdir()
    }
    assert found["cpu-host"] == Cluster() != found["cpu-ethernet"]
    assert (found["a100-80gb"].devices_per_host, found["a100-80gb"].device.memory_bytes) == (8, 72 << 30)


def test_a_bundled_file_goes_by_its_name():
    assert load_cluster("v100-32gb").device.memory_bytes == 28 << 30
    with pytest.raises(SettingsError, match=r"there is no file v100, and the bundled ones are: .*v100-32gb"):
        load_cluster("v100")


def test_half_a_network_warns(tmp_path):
    (tmp_path / "c.toml").write_text("version = 1\ndevices_per_host = 8\nnetwork.latency_microseconds = 30")
    with pytest.warns(UserWarning, match="lacks 'gb_per_second', so it is 3"):
        assert load_cluster(tmp_path / "c.toml").network == Link(30, 3)


@pytest.mark.parametrize(("size", "count"), [(7, 7), ("7", 7), ("6GiB", 6 << 30), (" 1.5 gb", 1_500_000_000)])
def test_sizes_as_people_write_them(size, count):
    assert parse_bytes(size) == count


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version = 1\n[device]\ngflop = 1", "unknown key 'device.gflop'; the nearest is 'device.gflops'"),
        ("version = 1\ngflops = 1", "unknown key 'gflops'; the nearest is 'device.gflops'"),
        ("version = 1\n[links]", "unknown key 'links'; the nearest is 'link'"),
        ("version = 1\nlink.gb_per_second = '4'", "link.gb_per_second: expected 'float', got 'str'"),
        ("version = 1\nlink.gb_per_second = 0", "link.gb_per_second: expected 'float' >="),
        ("version = 1\ndevice.gflops = nan", "device.gflops: expected 'float' >="),
        ("version = 1\nlink.latency_microseconds = inf", "link.latency_microseconds: expected 'float' <="),
        ("version = 1\nlink = 3", "link: expected 'object', got 'int'"),
        (
            "version = 1\ndevice.memory = '80 gigs'",
            'device: memory: expected a positive number of bytes, or text such as "80GiB"',
        ),
        ("version = 1\ndevice.memory = 0", "device: memory: expected a positive number"),
        ("version = 1\ndevices_per_host = 0", "devices_per_host: expected 'int' >= 1"),
        ("version = 1\n[network]", ".network. joins hosts, so set 'devices_per_host' too"),
        ("version = '1'", "version: expected 'int', got 'str'"),
        ("[link]", "missing key 'version'"),
        ("version = 4\n[hosts]", "version is 4, but this release of autopar reads versions 1 to 3"),
        ("version = 3\ndevice.reserved_memory = '1GiB'", "device: reserved_memory is a part of 'memory'"),
        ("version = 3\ndevice = {memory = 9, reserved_memory = 9}", "device: reserved_memory is a part of"),
        ("version = 3\ndevice = {memory = 9, reserved_memory = '8%'}", "device: reserved_memory: expected a"),
        ("version = 3\noverlap.all_reduce = 1", "overlap.all_reduce: expected 'float' < 1"),
        (
            "version = 3\ndevice.dispatch_microseconds = 9",
            "device.dispatch_microseconds needs device.kernels",
        ),
        (
            "version = 2\ndevice.kernels = 'tpu'",
            "device.kernels: invalid enum value 'tpu'; expected one of 'cpu', 'gpu'",
        ),
        ("version =\u00a02", r"not valid TOML: .*line 1.*version =.xa02"),
        ("version = 1\ngflops: 3", "not valid TOML: .*line 2"),
        ("version = 1".encode("utf-16"), "the file's encoding isn't UTF-8"),
        pytest.param("#" * 2_000_000, "a settings file may have at most", id="huge"),
    ],
)
def test_a_fault_names_the_file_and_the_key(tmp_path, text, message):
    (tmp_path / "c.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(SettingsError, match=f"c.toml: {message}"):
        load_cluster(tmp_path / "c.toml")


def test_a_version_1_file_of_gpus_shards_as_its_successor_does():
    """Version 1 has one rate for all dtypes, that of bfloat16, so its float32 step is optimistic."""
    graph, paths = (
        mlp_step([4096, 65536, 4096], 256),
        (FIXTURE.with_name("cluster-v1-a100.toml"), "a100-80gb"),
    )
    old, new = (search(graph, 8, load_cluster(path)) for path in paths)
    assert old.mesh == new.mesh and slices(old) == slices(new) == ({8}, {8})
    matmul_seconds = 5 * 2 * 256 * 4096 * 65536 / 8 / 203e12
    assert matmul_seconds < old.seconds < new.seconds
