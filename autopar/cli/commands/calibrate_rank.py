"""The program of each rank of `autopar calibrate`. Its arguments are the seconds to spend and the file to write."""

import sys
from collections import Counter
from pathlib import Path

import msgspec

from ...engine import registry
from ...engine.distributed.launch import LAUNCH


def main(seconds: float, draft: Path) -> None:
    calibration = registry.load("cpu", "calibration")
    per_host = max(Counter(calibration.hosts_of_job()).values())
    cluster = calibration.cluster_of(calibration.Probes().rounds(seconds), LAUNCH.ranks, per_host)
    if LAUNCH.rank == 0:
        device = {key: item for key, item in msgspec.to_builtins(cluster.device).items() if item is not None}
        links: dict[str, object] = {"link": cluster.link} if per_host > 1 else {}
        if cluster.network:
            links |= {"devices_per_host": per_host, "network": cluster.network}
        draft.write_bytes(msgspec.toml.encode({"version": cluster.version, "device": device, **links}))


if __name__ == "__main__":
    main(float(sys.argv[1]), Path(sys.argv[2]))
