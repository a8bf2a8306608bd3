"""The program of each rank of `autopar calibrate`. Its arguments are the seconds, the file to write and `--device`."""

import sys
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec

from ... import context
from ...engine import registry
from ...engine.backend.probing import hosts_of_job
from ...engine.distributed.launch import LAUNCH
from ...engine.sharding.cluster import MODEL_OF_KEY, Overlap
from ..devices import use_device


def main(seconds: float, draft: Path, flag: str) -> None:
    description, choice = use_device(flag), context._options().runs_on
    if LAUNCH.rank == 0:
        print(description, flush=True)
    probes = registry.load(choice.backend, "calibration").create(choice)
    per_host = max(Counter(hosts_of_job()).values())
    cluster = probes.cluster(probes.rounds(seconds), per_host)
    if LAUNCH.rank == 0:
        kernels, table = cluster.device.kernels, _without_none(msgspec.to_builtins(cluster))
        table["device"] = {
            key: item for key, item in table["device"].items() if MODEL_OF_KEY.get(key, kernels) == kernels
        }
        for name in table.keys() & {"link", "network"}:
            del table[name]["hop_microseconds"]  # The measured latency includes the hops.
        del table["packs_shards"], table["device"]["activation_overhead"]
        if per_host == 1:
            del table["link"]
        if cluster.overlap == Overlap():
            del table["overlap"]
        draft.write_bytes(msgspec.toml.encode(table))


def _without_none(table: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_none(item) if isinstance(item, dict) else item
        for key, item in table.items()
        if item is not None
    }


if __name__ == "__main__":
    main(float(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
