import numpy as np
import pytest

from autopar.engine.backend.cpu import calibration
from autopar.engine.backend.cpu.calibration import cluster_of

USUAL = [0.02, 0.01, 2e-5, 1e-5, 3e-4, 4e-5, 0.008, 1e-5]


def test_rates_are_work_over_time():
    cluster = cluster_of([USUAL], ranks=4)
    assert cluster.device.gflops == pytest.approx(3 * 2 * calibration._SIDE**3 / 0.02e9, rel=0.01)
    assert cluster.device.numpy.call_microseconds == 10 == cluster.link.latency_microseconds
    # In rings of 4, a rank sends 3/2 of the array to reduce it, and 3/4 each to scatter and to gather it.
    assert cluster.link.gb_per_second == pytest.approx(3 * 4 * calibration._SENT / 0.008e9, rel=0.01)


def test_the_network_gets_the_time_that_the_hosts_own_links_dont_explain():
    sent = 4 * calibration._SENT
    # Of what a rank of four sends, a third crosses between two hosts: at 0.1 GB/s here, and the rest at 2.
    within, among_all = 2 * sent / 2e9, 3 * sent * (1 / 0.3e9 + 2 / 6e9)
    cluster = cluster_of([[*USUAL[:6], within, 1e-6, among_all, 5e-5]], ranks=4, per_host=2)
    assert (cluster.devices_per_host, cluster.network.latency_microseconds) == (2, 50)
    assert (cluster.link.gb_per_second, cluster.network.gb_per_second) == pytest.approx((2, 0.1), rel=0.01)


def test_a_slow_spell_changes_nothing():
    assert cluster_of([USUAL] * 3 + [np.multiply(USUAL, 5)] * 2, 2) == cluster_of([USUAL], 2)


def test_overhead_that_exceeds_its_probe_still_gives_rates():
    cluster = cluster_of([[1, 1, 1, 9, 1, 5, 1, 9]], 2)
    assert (
        min(cluster.device.vector_gflops, cluster.device.numpy.call_microseconds, cluster.link.gb_per_second)
        > 0
    )
