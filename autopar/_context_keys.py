"""The keys of `set_context` and `set_auto_parallel_context`, with their defaults and checks."""

import os
from typing import Any

from ._keys import Key, Settings, inert
from .engine.distributed.launch import LAUNCH
from .engine.distributed.watchdog.hang_detection import TIMEOUT, timeout_of
from .engine.planner.search.presets import STRATEGY_NAMES
from .engine.sharding.cluster import parse_bytes
from .engine.sharding.layout import FRAMEWORKS, MAX_DEVICES, RECOMPUTE_MODES, ZERO_STAGES
from .engine.spmd.schedule import MAX_CHUNKS, SCHEDULE_NAMES

GRAPH_MODE = 0
PYNATIVE_MODE = 1
STRICT, COMPATIBLE, LAX = range(3)
RELEASE, DEBUG = range(2)


class ParallelMode:
    STAND_ALONE = "stand_alone"
    DATA_PARALLEL = "data_parallel"
    HYBRID_PARALLEL = "hybrid_parallel"
    SEMI_AUTO_PARALLEL = "semi_auto_parallel"
    AUTO_PARALLEL = "auto_parallel"
    MODE_LIST = (STAND_ALONE, DATA_PARALLEL, HYBRID_PARALLEL, SEMI_AUTO_PARALLEL, AUTO_PARALLEL)


DATASET_STRATEGIES = ("data_parallel", "full_batch")
SEARCH_KEYS = ("search_mode", "auto_parallel_search_mode")
PLAN_FILE_KEYS = ("strategy_ckpt_load_file", "strategy_ckpt_save_file")
DEGREE_KEYS = {name: f"{name}_parallel" for name in ("data", "tensor", "context", "expert")}
LAYOUT_KEYS = (*DEGREE_KEYS.values(), "zero")
_MAX_MICRO_BATCHES = 65536
_SEARCH_MODES = ("dynamic_programming", "recursive_programming", "sharding_propagation")
_GROUP_MODES = ("all_group_parallel", "same_server_group_parallel", "no_group_parallel")
NEAREST_SCHEDULES = {
    "gpipe": "1f1b",
    "seqpipe": "1f1b",
    "seqvpp": "interleaved",
    "seqsmartvpp": "interleaved",
    "zero_bubble_v": "zero_bubble",
}
"""MindSpore's other schedulers, and what runs in their place."""
_PIPELINE_KEYS = {
    "pipeline_interleave": Key(False),
    "pipeline_scheduler": Key("1f1b", ("auto", *SCHEDULE_NAMES, *NEAREST_SCHEDULES)),
    "pipeline_chunks": Key(None, range(1, MAX_CHUNKS + 1), (int, type(None))),
}
_PATH = Key("", types=(str, os.PathLike))


def as_input_sharding(entry: Any) -> Any:
    """An entry of `dataset_strategy` for the engine: slice counts, or a Layout's sharding."""
    return entry._sharding() if hasattr(entry, "_sharding") else entry


def _check_dataset_strategy(strategy: str | tuple[Any, ...]) -> None:
    message = (
        f"For 'set_auto_parallel_context', 'dataset_strategy' should be one of {DATASET_STRATEGIES}, or a "
        f"Layout or a tuple of positive slice counts for each input, such as ((4, 2), (4,)), but got {strategy!r}"
    )
    if isinstance(strategy, str):
        if strategy not in DATASET_STRATEGIES:
            raise ValueError(message)
        return
    slices = [getattr(as_input_sharding(entry), "slices", entry) for entry in strategy]
    if not all(isinstance(counts, tuple) and all(type(n) is int for n in counts) for counts in slices):
        raise TypeError(message)
    if not slices or any(count < 1 for counts in slices for count in counts):
        raise ValueError(message)


def limit_in_bytes(limit: float | str | None) -> Any:
    try:
        return None if limit is None else parse_bytes(f"{limit:f}" if isinstance(limit, float) else limit)
    except ValueError as error:
        raise ValueError(f"For 'set_auto_parallel_context', 'memory_limit': {error}") from None


def _check_micro_batches(count: int | str) -> None:
    if count != "auto" and not (isinstance(count, int) and 1 <= count <= _MAX_MICRO_BATCHES):
        raise (ValueError if isinstance(count, int) else TypeError)(
            f"For 'set_auto_parallel_context', 'grad_accumulation_step' should be from 1 to {_MAX_MICRO_BATCHES}, "
            f"or 'auto', but got {count!r}"
        )


def _check_timeout(seconds: float) -> None:
    timeout_of(seconds, "For 'set_auto_parallel_context', 'timeout'")


def _table(name: str, keys: dict[str, Key], default: dict[str, Any] | None = None, works: bool = True) -> Key:
    """A key whose value is a dict with these keys."""
    return Key(default or {}, works=works, check=lambda given: Settings(name, keys).update(given))


_FUSION = _table(
    "comm_fusion",
    {
        "mode": Key("auto", ("auto", "size", "index")),
        "config": Key(None, types=(int, float, list, type(None))),
    },
)
_ALGORITHMS = inert(conv_fprop_algo="normal", conv_dgrad_algo="normal", conv_wgrad_algo="normal")

GENERAL_KEYS = {
    "mode": Key(GRAPH_MODE, (GRAPH_MODE, PYNATIVE_MODE)),
    "device_target": Key("CPU", ("CPU", "GPU", "Ascend")),
    "device_id": Key(0, range(MAX_DEVICES)),
    "gpu_config": _table(
        "gpu_config", {"matmul_allow_tf32": Key(False), "conv_allow_tf32": Key(False), **_ALGORITHMS}
    ),
    "precompile_only": Key(False),
    "check_bprop": Key(False),
    "save_graphs": Key(False, range(4), (bool, int), works=False),
    "deterministic": Key("OFF", ("ON", "OFF"), works=False),
    "jit_syntax_level": Key(LAX, (STRICT, COMPATIBLE, LAX), works=False),
    "debug_level": Key(RELEASE, (RELEASE, DEBUG), works=False),
    "memory_optimize_level": Key("O0", ("O0", "O1"), works=False),
    **inert(
        aoe_config={},
        aoe_tune_mode="",
        ascend_config={},
        auto_tune_mode="",
        compile_cache_path="",
        disable_format_transform=False,
        enable_auto_mixed_precision=False,
        enable_compile_cache=False,
        enable_graph_kernel=False,
        enable_reduce_precision=True,
        enable_sparse=False,
        env_config_path="",
        exception_dump="2",
        exec_order="bfs",
        grad_for_scalar=False,
        graph_kernel_flags="",
        inter_op_parallel_num=0,
        jit_config={},
        jit_enable_inplace_ops=False,
        load_compile_cache=False,
        max_call_depth=1000,
        max_device_memory="1024GB",
        memory_offload="OFF",
        mempool_block_size="1GB",
        op_timeout=900,
        print_file_path="",
        profiling_options="",
        pynative_synchronize=False,
        reserve_class_name_in_scope=True,
        runtime_num_threads=30,
        save_compile_cache=False,
        save_graphs_path="",
        support_binary=False,
        variable_memory_max_size="0GB",
    ),
}

PARALLEL_KEYS = {
    "parallel_mode": Key(ParallelMode.STAND_ALONE, ParallelMode.MODE_LIST),
    "device_num": Key(LAUNCH.ranks, range(1, MAX_DEVICES + 1)),
    "global_rank": Key(LAUNCH.rank, range(MAX_DEVICES)),
    "full_batch": Key(False),
    "gradients_mean": Key(False),
    "gradient_compression": Key("none", ("none", "bfloat16")),
    "grad_accumulation_step": Key(1, types=(int, str), check=_check_micro_batches),
    "pipeline_stages": Key(1, range(1, MAX_DEVICES + 1)),
    "pipeline_result_broadcast": Key(True),  # A result is on every rank either way.
    "cluster": Key(None, types=(str, os.PathLike, type(None))),
    "memory_limit": Key(None, types=(int, float, str, type(None)), check=limit_in_bytes),
    "timeout": Key(TIMEOUT.seconds, types=(int, float), check=_check_timeout),
    "strategy": Key("auto", STRATEGY_NAMES),
    **dict.fromkeys(DEGREE_KEYS.values(), Key(None, range(1, MAX_DEVICES + 1), (int, type(None)))),
    "zero": Key(None, ZERO_STAGES, (int, type(None))),
    "recompute": Key("auto", ("auto", *RECOMPUTE_MODES)),
    "framework": Key(None, FRAMEWORKS, (str, type(None))),
    "dataset_strategy": Key("data_parallel", types=(str, tuple), check=_check_dataset_strategy),
    "parameter_broadcast": Key(False),
    "enable_parallel_optimizer": Key(False),
    **dict.fromkeys(PLAN_FILE_KEYS, _PATH),
    "strategy_ckpt_config": _table(
        "strategy_ckpt_config", {"load_file": _PATH, "save_file": _PATH, "only_trainable_params": Key(True)}
    ),
    **dict.fromkeys(SEARCH_KEYS, Key(_SEARCH_MODES[0], _SEARCH_MODES)),
    "sharding_propagation": Key(False),
    "communi_parallel_mode": Key(_GROUP_MODES[0], _GROUP_MODES, works=False),
    "comm_fusion": _table(
        "comm_fusion",
        {"openstate": Key(True), **dict.fromkeys(("allreduce", "allgather", "reducescatter"), _FUSION)},
        {"allreduce": {"mode": "auto", "config": 64}},
        works=False,
    ),
    "parallel_optimizer_config": _table(
        "parallel_optimizer_config",
        {
            "gradient_accumulation_shard": Key(True),
            "parallel_optimizer_threshold": Key(64),
            "optimizer_weight_shard_size": Key(-1),
            "optimizer_level": Key("level1", ("level1", "level2", "level3")),
        },
        {"gradient_accumulation_shard": True},
        works=False,
    ),
    "pipeline_config": _table(
        "pipeline_config", _PIPELINE_KEYS, {"pipeline_interleave": False, "pipeline_scheduler": "1f1b"}
    ),
    **_PIPELINE_KEYS,
    **inert(
        all_reduce_fusion_config=[],
        auto_pipeline=False,
        dump_device_local_norm=False,
        dump_local_norm=False,
        dump_local_norm_path="",
        enable_alltoall=False,
        force_fp32_communication=False,
        gradient_fp32_sync=True,
        group_ckpt_save_file="",
        init_param_in_compile=True,
        loss_repeated_mean=True,
        optimizer_weight_shard_aggregated_save=False,
        optimizer_weight_shard_size=-1,
        pipeline_segments=1,
    ),
}

PARAMETER_SERVER_KEYS = inert(
    enable_ps=False,
    server_mode="PARAMETER_SERVER",
    ms_role="",
    worker_num=0,
    server_num=0,
    scheduler_ip="",
    scheduler_port=0,
    enable_ssl=False,
    config_file_path="",
)
