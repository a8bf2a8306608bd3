"""Process-wide settings: the execution mode, and how work is shared among ranks."""

import difflib
import functools
import os
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from .engine.options import Options
from .engine.planner import STRATEGY_NAMES
from .engine.runtime import endings
from .engine.runtime.launch import LAUNCH, share_cores

__all__ = [
    "GRAPH_MODE",
    "PYNATIVE_MODE",
    "ParallelMode",
    "get_auto_parallel_context",
    "get_context",
    "reset_auto_parallel_context",
    "set_auto_parallel_context",
    "set_context",
]

GRAPH_MODE = 0
PYNATIVE_MODE = 1


class ParallelMode:
    STAND_ALONE = "stand_alone"
    DATA_PARALLEL = "data_parallel"
    HYBRID_PARALLEL = "hybrid_parallel"
    SEMI_AUTO_PARALLEL = "semi_auto_parallel"
    AUTO_PARALLEL = "auto_parallel"
    MODE_LIST = (STAND_ALONE, DATA_PARALLEL, HYBRID_PARALLEL, SEMI_AUTO_PARALLEL, AUTO_PARALLEL)


@dataclass(frozen=True)
class _Key:
    default: Any
    allowed: Collection[Any] | None = None
    types: tuple[type, ...] = ()
    """By default, that of `default`."""
    works: bool = True
    """If not, the value is kept for `get`, and setting it warns."""


class _Settings:
    def __init__(self, setter: str, keys: Mapping[str, _Key]) -> None:
        self.setter = setter
        self.keys = keys
        self.chosen: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        return self.chosen[name] if name in self.chosen else self._key(name).default

    def update(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            self._check(name, value)
        for name, value in values.items():
            if not self.keys[name].works and value != self[name]:
                warnings.warn(f"{self.setter}({name}={value!r}) has no effect in autopar", stacklevel=3)
        self.chosen.update(values)

    def _key(self, name: str) -> _Key:
        if name not in self.keys:
            (nearest,) = difflib.get_close_matches(name, self.keys, n=1, cutoff=0)
            raise ValueError(f"{self.setter} has no key '{name}'. Did you mean '{nearest}'?")
        return self.keys[name]

    def _check(self, name: str, value: Any) -> None:
        key = self._key(name)
        types = key.types or (type(key.default),)
        if not isinstance(value, types) or (isinstance(value, bool) and bool not in types):
            expected = " or ".join(kind.__name__ for kind in types)
            raise TypeError(f"For '{self.setter}', '{name}' should be {expected}, but got {value!r}")
        if key.allowed is not None and value not in key.allowed:
            span = key.allowed
            expected = f"from {span[0]} to {span[-1]}" if isinstance(span, range) else f"one of {list(span)}"
            raise ValueError(f"For '{self.setter}', '{name}' should be {expected}, but got {value!r}")


def _inert(**defaults: Any) -> dict[str, _Key]:
    return {name: _Key(default, works=False) for name, default in defaults.items()}


_MAX_DEVICES = 4096
_DATASET_STRATEGIES = ("data_parallel", "full_batch")

_general = _Settings(
    "set_context",
    {
        "mode": _Key(GRAPH_MODE, (GRAPH_MODE, PYNATIVE_MODE)),
        "device_target": _Key("CPU", ("CPU", "GPU", "Ascend")),
        "precompile_only": _Key(False),
        "check_bprop": _Key(False),
        **_inert(
            device_id=0,
            enable_graph_kernel=False,
            enable_reduce_precision=True,
            enable_sparse=False,
            graph_kernel_flags="",
            max_call_depth=1000,
            max_device_memory="1024GB",
            pynative_synchronize=False,
            reserve_class_name_in_scope=True,
            save_graphs=False,
            save_graphs_path="",
            variable_memory_max_size="0GB",
        ),
    },
)

_parallel = _Settings(
    "set_auto_parallel_context",
    {
        "parallel_mode": _Key(ParallelMode.STAND_ALONE, ParallelMode.MODE_LIST),
        "device_num": _Key(LAUNCH.ranks, range(1, _MAX_DEVICES + 1)),
        "global_rank": _Key(LAUNCH.rank, range(_MAX_DEVICES)),
        "full_batch": _Key(False),
        "gradients_mean": _Key(False),
        "cluster": _Key(None, types=(str, os.PathLike, type(None))),
        "strategy": _Key("auto", STRATEGY_NAMES),
        "dataset_strategy": _Key("data_parallel", types=(str, tuple), works=False),
        "parameter_broadcast": _Key(False),
        **_inert(
            all_reduce_fusion_config=[],
            auto_parallel_search_mode="dynamic_programming",
            comm_fusion={"allreduce": {"mode": "auto", "config": 64}},
            communi_parallel_mode="all_group_parallel",
            enable_alltoall=False,
            enable_parallel_optimizer=False,
            grad_accumulation_step=1,
            gradient_fp32_sync=True,
            group_ckpt_save_file="",
            loss_repeated_mean=True,
            optimizer_weight_shard_aggregated_save=False,
            optimizer_weight_shard_size=-1,
            parallel_optimizer_config={"gradient_accumulation_shard": True},
            pipeline_stages=1,
            search_mode="dynamic_programming",
            sharding_propagation=False,
            strategy_ckpt_load_file="",
            strategy_ckpt_save_file="",
        ),
    },
)


def set_context(**settings: Any) -> None:
    """Set `mode` (GRAPH_MODE or PYNATIVE_MODE), `device_target` or `precompile_only`."""
    before = _general["device_target"]
    _general.update(settings)
    if (target := _general["device_target"]) not in ("CPU", before):
        warnings.warn(
            f"device_target='{target}' is accepted, but autopar runs the job on the CPU", stacklevel=2
        )


def get_context(attr_key: str) -> Any:
    return _general[attr_key]


def set_auto_parallel_context(**settings: Any) -> None:
    """Set `parallel_mode`, `device_num`, `global_rank`, `full_batch`, `cluster` and the like.

    `device_num` and `global_rank` start as the launcher's, and need setting only to compile for another job.
    """
    dataset = settings.get("dataset_strategy")
    if isinstance(dataset, str):
        if dataset not in _DATASET_STRATEGIES:
            raise ValueError(
                f"For 'set_auto_parallel_context', 'dataset_strategy' should be one of {_DATASET_STRATEGIES}, "
                f"but got {dataset!r}"
            )
        del settings["dataset_strategy"]
        if settings.setdefault("full_batch", dataset == "full_batch") != (dataset == "full_batch"):
            raise ValueError(f"dataset_strategy={dataset!r} contradicts full_batch={settings['full_batch']}")
    _parallel.update(settings)
    if "full_batch" in settings and not isinstance(dataset, tuple):
        _parallel.chosen["dataset_strategy"] = _DATASET_STRATEGIES[settings["full_batch"]]
    _options.cache_clear()
    if LAUNCH.ranks > 1 and _parallel["parallel_mode"] != ParallelMode.STAND_ALONE:
        endings.leave_together()


def get_auto_parallel_context(attr_key: str) -> Any:
    return _parallel[attr_key]


def reset_auto_parallel_context() -> None:
    _parallel.chosen.clear()
    _options.cache_clear()


def _tensors_are_global() -> bool:
    return _options().tensors_are_global


def _ranks_are_replicas() -> bool:
    """Whether each rank trains its own copy of the model on its own batch."""
    return _parallel["parallel_mode"] in (ParallelMode.DATA_PARALLEL, ParallelMode.HYBRID_PARALLEL)


@functools.cache
def _options() -> Options:
    job = Options(_parallel["device_num"], _parallel["global_rank"])
    if _parallel["parallel_mode"] == ParallelMode.STAND_ALONE:
        return job
    job = job._replace(parameter_broadcast=_parallel["parameter_broadcast"])
    if _ranks_are_replicas():
        return job
    cluster = _parallel["cluster"]
    return job._replace(
        tensors_are_global=True,
        full_batch=_parallel["full_batch"],
        cluster=cluster and os.fspath(cluster),
        strategy=_parallel["strategy"],
    )


# Here and not in `init()`: a script may forget that, or fail before it.
if LAUNCH.ranks > 1:
    share_cores()
    endings.end_job_on_exception()
