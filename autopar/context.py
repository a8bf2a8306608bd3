"""Process-wide settings: the execution mode, and how work is shared among ranks."""

import functools
import os
import warnings
from typing import Any

from ._keys import Key, Settings, inert, warn_of_no_effect
from .engine.backend.base import backend_for
from .engine.distributed import shutdown
from .engine.distributed.launch import LAUNCH
from .engine.distributed.resources import share_cores
from .engine.distributed.watchdog.hang_detection import TIMEOUT, timeout_of
from .engine.distributed.world import require_one_job
from .engine.driver.devices import GPU, named_device, why_no_gpu
from .engine.ir.origin import user_line
from .engine.options import DeviceChoice, Options
from .engine.plan_file.format import PlanFile
from .engine.planner.search.presets import STRATEGY_NAMES
from .engine.sharding.cluster import parse_bytes

__all__ = [
    "GRAPH_MODE",
    "PYNATIVE_MODE",
    "ParallelMode",
    "get_auto_parallel_context",
    "get_context",
    "reset_auto_parallel_context",
    "set_auto_parallel_context",
    "set_context",
    "set_device",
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


_MAX_DEVICES = 4096
_MAX_MICRO_BATCHES = 65536
_DATASET_STRATEGIES = ("data_parallel", "full_batch")
_SEARCH_MODES = ("dynamic_programming", "recursive_programming", "sharding_propagation")
_SEARCH_KEYS = ("search_mode", "auto_parallel_search_mode")
_PLAN_FILE_KEYS = ("strategy_ckpt_load_file", "strategy_ckpt_save_file")
_GROUP_MODES = ("all_group_parallel", "same_server_group_parallel", "no_group_parallel")


def _check_dataset_strategy(strategy: str | tuple[Any, ...]) -> None:
    message = (
        f"For 'set_auto_parallel_context', 'dataset_strategy' should be one of {_DATASET_STRATEGIES}, or a "
        f"tuple of positive slice counts for each input, such as ((4, 2), (4,)), but got {strategy!r}"
    )
    if isinstance(strategy, str):
        if strategy not in _DATASET_STRATEGIES:
            raise ValueError(message)
    elif not all(isinstance(counts, tuple) and all(type(n) is int for n in counts) for counts in strategy):
        raise TypeError(message)
    elif not strategy or any(count < 1 for counts in strategy for count in counts):
        raise ValueError(message)


def _limit_in_bytes(limit: float | str | None) -> Any:
    try:
        return None if limit is None else parse_bytes(f"{limit:f}" if isinstance(limit, float) else limit)
    except ValueError as error:
        raise ValueError(f"For 'set_auto_parallel_context', 'memory_limit': {error}") from None


def _check_timeout(seconds: float) -> None:
    timeout_of(seconds, "For 'set_auto_parallel_context', 'timeout'")


def _check_fusion(fusion: dict[str, Any]) -> None:
    keys = {
        "mode": Key("auto", ("auto", "size", "index")),
        "config": Key(None, types=(int, float, list, type(None))),
    }
    kind = Key({}, check=Settings("comm_fusion", keys).update)
    Settings("comm_fusion", dict.fromkeys(("allreduce", "allgather", "reducescatter"), kind)).update(fusion)


def _check_optimizer_config(config: dict[str, Any]) -> None:
    keys = {"gradient_accumulation_shard": Key(True), "parallel_optimizer_threshold": Key(64)}
    Settings("parallel_optimizer_config", keys).update(config)


def _check_gpu_config(config: dict[str, Any]) -> None:
    keys = {"matmul_allow_tf32": Key(False), "conv_allow_tf32": Key(False)}
    keys |= inert(conv_fprop_algo="normal", conv_dgrad_algo="normal", conv_wgrad_algo="normal")
    Settings("gpu_config", keys).update(config)


_general = Settings(
    "set_context",
    {
        "mode": Key(GRAPH_MODE, (GRAPH_MODE, PYNATIVE_MODE)),
        "device_target": Key("CPU", ("CPU", "GPU", "Ascend")),
        "device_id": Key(0, range(_MAX_DEVICES)),
        "gpu_config": Key({}, check=_check_gpu_config),
        "precompile_only": Key(False),
        "check_bprop": Key(False),
        **inert(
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

_parallel = Settings(
    "set_auto_parallel_context",
    {
        "parallel_mode": Key(ParallelMode.STAND_ALONE, ParallelMode.MODE_LIST),
        "device_num": Key(LAUNCH.ranks, range(1, _MAX_DEVICES + 1)),
        "global_rank": Key(LAUNCH.rank, range(_MAX_DEVICES)),
        "full_batch": Key(False),
        "gradients_mean": Key(False),
        "gradient_compression": Key("none", ("none", "bfloat16")),
        "grad_accumulation_step": Key(1, range(1, _MAX_MICRO_BATCHES + 1)),
        "pipeline_stages": Key(1, range(1, _MAX_DEVICES + 1)),
        "cluster": Key(None, types=(str, os.PathLike, type(None))),
        "memory_limit": Key(None, types=(int, float, str, type(None)), check=_limit_in_bytes),
        "timeout": Key(TIMEOUT.seconds, types=(int, float), check=_check_timeout),
        "strategy": Key("auto", STRATEGY_NAMES),
        "dataset_strategy": Key("data_parallel", types=(str, tuple), check=_check_dataset_strategy),
        "parameter_broadcast": Key(False),
        "enable_parallel_optimizer": Key(False),
        **dict.fromkeys(_PLAN_FILE_KEYS, Key("", types=(str, os.PathLike))),
        **dict.fromkeys(_SEARCH_KEYS, Key(_SEARCH_MODES[0], _SEARCH_MODES)),
        "sharding_propagation": Key(False),
        "communi_parallel_mode": Key(_GROUP_MODES[0], _GROUP_MODES, works=False),
        "comm_fusion": Key({"allreduce": {"mode": "auto", "config": 64}}, works=False, check=_check_fusion),
        "parallel_optimizer_config": Key(
            {"gradient_accumulation_shard": True}, works=False, check=_check_optimizer_config
        ),
        **inert(
            all_reduce_fusion_config=[],
            all_reduce_fusion_split_sizes=[],
            enable_all_reduce_fusion=False,
            enable_alltoall=False,
            gradient_fp32_sync=True,
            group_ckpt_save_file="",
            loss_repeated_mean=True,
            optimizer_weight_shard_aggregated_save=False,
            optimizer_weight_shard_size=-1,
        ),
    },
)

_plan_files: dict[str, PlanFile | None] = {}


def set_context(**settings: Any) -> None:
    """Set `mode` (GRAPH_MODE or PYNATIVE_MODE), `device_target`, `device_id`, `gpu_config` or `precompile_only`."""
    target_before, id_before = _general["device_target"], _general["device_id"]
    _general.update(settings)
    _options.cache_clear()
    target, is_new_id = _general["device_target"], _general["device_id"] != id_before
    if _takes_gpu():
        backend_for(_gpu())  # now, when all ranks are here, since they may have to share out the GPUs
    elif target not in ("CPU", target_before):
        reason = why_no_gpu() if target == "GPU" else "it has no back end for that"
        message = (
            f"device_target='{target}' is accepted, but autopar runs the job on the CPU, because {reason}"
        )
        warnings.warn_explicit(message, UserWarning, *user_line())
    if is_new_id and not (_takes_gpu() and LAUNCH.ranks == 1):
        warn_of_no_effect(f"set_context(device_id={_general['device_id']})", " unless one rank runs on a GPU")


def set_device(device_target: str, device_id: int | None = None) -> None:
    """Run on the "CPU" or on a "GPU": that of the local rank, or in a job of one rank that of `device_id`."""
    set_context(device_target=device_target, **{} if device_id is None else {"device_id": device_id})


def get_context(attr_key: str) -> Any:
    return _general[attr_key]


def set_auto_parallel_context(**settings: Any) -> None:
    """Set `parallel_mode`, `device_num`, `global_rank`, `full_batch`, `cluster`, `memory_limit`, `timeout` and more.

    `device_num` and `global_rank` start as the launcher's, and need setting only to compile for another job.
    """
    if "dataset_strategy" in settings:
        dataset = settings["dataset_strategy"]
        if settings.setdefault("full_batch", dataset == "full_batch") != (dataset == "full_batch"):
            raise ValueError(f"dataset_strategy={dataset!r} contradicts full_batch={settings['full_batch']}")
    elif "full_batch" in settings:
        settings["dataset_strategy"] = _DATASET_STRATEGIES[settings["full_batch"] is True]
    if modes := [settings[key] for key in _SEARCH_KEYS if key in settings]:
        if modes[0] != modes[-1]:
            raise ValueError(f"{' and '.join(_SEARCH_KEYS)} are two names of one key, but got {modes}")
        settings.update(dict.fromkeys(_SEARCH_KEYS, modes[0]))
    if settings.get("parallel_mode", ParallelMode.STAND_ALONE) != ParallelMode.STAND_ALONE:
        require_one_job()
    _parallel.update(settings)
    TIMEOUT.chosen = _parallel.chosen.get("timeout")
    if "recursive_programming" in modes:
        warn_of_no_effect("search_mode='recursive_programming'", ", whose one search serves every mode")
    for key in ("enable_parallel_optimizer", *_PLAN_FILE_KEYS):
        if (
            _ranks_are_replicas()
            and _parallel[key]
            and not settings.keys().isdisjoint([key, "parallel_mode"])
        ):
            warn_of_no_effect(key, " unless parallel_mode is one of the automatic modes")
    is_staged = _parallel["pipeline_stages"] > 1 and not settings.keys().isdisjoint(
        ["pipeline_stages", "parallel_mode"]
    )
    if is_staged and _ranks_are_replicas():
        warn_of_no_effect("pipeline_stages", " unless parallel_mode is one of the automatic modes")
    for key in settings.keys() & _PLAN_FILE_KEYS:
        _plan_files[key] = PlanFile(settings[key]) if settings[key] else None
    _options.cache_clear()
    if LAUNCH.ranks > 1 and _parallel["parallel_mode"] != ParallelMode.STAND_ALONE:
        shutdown.install_exit_barrier()


def get_auto_parallel_context(attr_key: str) -> Any:
    return _parallel[attr_key]


def reset_auto_parallel_context() -> None:
    _parallel.chosen.clear()
    TIMEOUT.chosen = None
    _plan_files.clear()
    _options.cache_clear()


def _tensors_are_global() -> bool:
    return _options().tensors_are_global


def _ranks_are_replicas() -> bool:
    """Whether each rank trains its own copy of the model on its own batch."""
    return _parallel["parallel_mode"] in (ParallelMode.DATA_PARALLEL, ParallelMode.HYBRID_PARALLEL)


def _takes_gpu() -> bool:
    return _general["device_target"] == "GPU" and not why_no_gpu()


def _gpu() -> DeviceChoice:
    config = _general["gpu_config"]
    return GPU._replace(
        gpu_index=_general["device_id"] if LAUNCH.ranks == 1 else None,
        tf32_matmuls=config.get("matmul_allow_tf32", False),
        tf32_convolutions=config.get("conv_allow_tf32", False),
    )


def _device() -> DeviceChoice:
    named = named_device() or DeviceChoice()
    return _gpu() if named.is_gpu or _takes_gpu() else named


@functools.cache
def _options() -> Options:
    limit = _limit_in_bytes(_parallel["memory_limit"])
    job = Options(_parallel["device_num"], _parallel["global_rank"], memory_limit=limit)
    job = job._replace(micro_batches=_parallel["grad_accumulation_step"], runs_on=_device())
    if _parallel["parallel_mode"] == ParallelMode.STAND_ALONE:
        return job
    job = job._replace(parameter_broadcast=_parallel["parameter_broadcast"])
    if _ranks_are_replicas():
        return job._replace(is_replica=True)
    cluster = _parallel["cluster"]
    return job._replace(
        tensors_are_global=True,
        full_batch=_parallel.chosen.get("full_batch"),
        cluster=cluster and os.fspath(cluster),
        strategy=_parallel["strategy"],
        stages=_parallel.chosen.get("pipeline_stages", None if job.micro_batches > 1 else 1),
        input_slices=dataset if isinstance(dataset := _parallel["dataset_strategy"], tuple) else (),
        shards_optimizer=_parallel["enable_parallel_optimizer"],
        load_from=_plan_files.get("strategy_ckpt_load_file"),
        save_to=_plan_files.get("strategy_ckpt_save_file") if LAUNCH.rank == 0 else None,
    )


# Here and not in `init()`: a script may forget that, or fail before it.
if LAUNCH.ranks > 1:
    share_cores()
    shutdown.end_job_on_exception()
