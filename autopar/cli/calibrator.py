"""What each rank of `autopar calibrate` runs. Its arguments are the seconds to spend, and the file to write."""

import sys
from pathlib import Path

import msgspec

from ..engine.runtime.calibration import Probes, cluster_of
from ..engine.runtime.launch import LAUNCH


def main(seconds: float, draft: Path) -> None:
    cluster = cluster_of(Probes().rounds(seconds), LAUNCH.ranks)
    if LAUNCH.rank == 0:
        device = {key: item for key, item in msgspec.to_builtins(cluster.device).items() if item is not None}
        link = {"link": cluster.link} if LAUNCH.ranks > 1 else {}
        draft.write_bytes(msgspec.toml.encode({"version": cluster.version, "device": device, **link}))


if __name__ == "__main__":
    main(float(sys.argv[1]), Path(sys.argv[2]))
