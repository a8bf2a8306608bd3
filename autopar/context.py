"""Process-wide settings: the execution mode, and how work is shared among ranks."""

import copy
import functools
import os
import warnings
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from . import _context_keys as keys
from ._context_keys import COMPATIBLE, DEBUG, GRAPH_MODE, LAX, PYNATIVE_MODE, RELEASE, STRICT, ParallelMode
from ._keys import Settings, warn_of_no_effect
from .engine.backend.base import backend_for
from .engine.distributed import shutdown
from .engine.distributed.launch import LAUNCH
from .engine.distributed.resources import share_cores
from .engine.distributed.watchdog.hang_detection import TIMEOUT
from .engine.distributed.world import require_one_job
from .engine.driver.devices import GPU, named_device, why_no_gpu
from .engine.ir.origin import user_line
from .engine.options import DeviceChoice, Options
from .engine.plan_file.format import PlanFile
from .engine.sharding.layout import ParallelLayout
from .engine.spmd.schedule import ScheduleRequest

__all__ = [
    "COMPATIBLE",
    "DEBUG",
    "GRAPH_MODE",
    "LAX",
    "PYNATIVE_MODE",
    "RELEASE",
    "STRICT",
    "ParallelMode",
    "get_auto_parallel_context",
    "get_context",
    "get_ps_context",
    "reset_auto_parallel_context",
    "reset_ps_context",
    "set_auto_parallel_context",
    "set_context",
    "set_deterministic",
    "set_device",
    "set_ps_context",
]

_REPLICA_MODES = (ParallelMode.DATA_PARALLEL, ParallelMode.HYBRID_PARALLEL)


class _ParallelSettings(Settings):
    """The process's parallel context, or the settings of one AutoParallel, whose `parent` is that."""

    def __init__(self, setter: str, parent: Settings | None = None, own: Collection[str] = ()) -> None:
        super().__init__(setter, keys.PARALLEL_KEYS, parent, own)
        self.plan_files: dict[str, PlanFile | None] = {}

    def __deepcopy__(self, memo: Any) -> "_ParallelSettings":
        twin = copy.copy(self)
        twin.chosen, twin.plan_files = dict(self.chosen), dict(self.plan_files)
        return twin

    def choose(self, **settings: Any) -> None:
        """`update`, with the keys that say the same in other words."""
        if isinstance(files := settings.get("strategy_ckpt_config"), dict):
            for name in files.keys() & {"load_file", "save_file"}:
                settings.setdefault(f"strategy_ckpt_{name}", files[name])
        if "dataset_strategy" in settings:
            dataset = settings["dataset_strategy"]
            if settings.setdefault("full_batch", dataset == "full_batch") != (dataset == "full_batch"):
                raise ValueError(
                    f"dataset_strategy={dataset!r} contradicts full_batch={settings['full_batch']}"
                )
        elif "full_batch" in settings:
            settings["dataset_strategy"] = keys.DATASET_STRATEGIES[settings["full_batch"] is True]
        if modes := [settings[key] for key in keys.SEARCH_KEYS if key in settings]:
            if modes[0] != modes[-1]:
                raise ValueError(
                    f"{' and '.join(keys.SEARCH_KEYS)} are two names of one key, but got {modes}"
                )
            settings.update(dict.fromkeys(keys.SEARCH_KEYS, modes[0]))
        if settings.get("parallel_mode", ParallelMode.STAND_ALONE) != ParallelMode.STAND_ALONE:
            require_one_job()
        if isinstance(table := settings.get("pipeline_config"), dict):
            self._check("pipeline_config", table)
            settings.update(table)
        self.update(settings)
        if nearest := keys.NEAREST_SCHEDULES.get(scheduler := settings.get("pipeline_scheduler", "")):
            message = f"autopar has no pipeline_scheduler {scheduler!r}, and runs {nearest!r} in its place"
            warnings.warn_explicit(message, UserWarning, *user_line())
        if "recursive_programming" in modes:
            warn_of_no_effect("search_mode='recursive_programming'", ", whose one search serves every mode")
        for key in ("enable_parallel_optimizer", *keys.PLAN_FILE_KEYS, *keys.LAYOUT_KEYS, "pipeline_stages"):
            is_new = self[key] != self.keys[key].default and not settings.keys().isdisjoint(
                [key, "parallel_mode"]
            )
            if is_new and self["parallel_mode"] in _REPLICA_MODES:
                warn_of_no_effect(key, " unless parallel_mode is one of the automatic modes")
        for key in settings.keys() & keys.PLAN_FILE_KEYS:
            self.plan_files[key] = PlanFile(settings[key]) if settings[key] else None
        _options_of.cache_clear()
        if LAUNCH.ranks > 1 and self["parallel_mode"] != ParallelMode.STAND_ALONE:
            shutdown.install_exit_barrier()


_general = Settings("set_context", keys.GENERAL_KEYS)
_parallel = _ParallelSettings("set_auto_parallel_context")
_parameter_server = Settings("set_ps_context", keys.PARAMETER_SERVER_KEYS)

_in_force = ContextVar("parallel settings", default=_parallel)
_of_cells: weakref.WeakKeyDictionary[Any, _ParallelSettings] = weakref.WeakKeyDictionary()
"""The settings of each AutoParallel that is alive, the oldest first."""


def set_context(**settings: Any) -> None:
    """Set `mode` (GRAPH_MODE or PYNATIVE_MODE), `device_target`, `device_id`, `gpu_config` or `precompile_only`."""
    target_before, id_before = _general["device_target"], _general["device_id"]
    _general.update(settings)
    _options_of.cache_clear()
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


def set_deterministic(deterministic: bool) -> None:
    """Has no effect: it chooses among kernels that autopar doesn't have."""
    set_context(deterministic="ON" if deterministic else "OFF")


def get_context(attr_key: str) -> Any:
    return _general[attr_key]


def set_auto_parallel_context(**settings: Any) -> None:
    """Set `parallel_mode`, `device_num`, `global_rank`, `full_batch`, `cluster`, `memory_limit`, `timeout` and more.

    `device_num` and `global_rank` start as the launcher's, and need setting only to compile for another job.
    """
    _parallel.choose(**settings)
    TIMEOUT.chosen = _parallel.chosen.get("timeout")


def get_auto_parallel_context(attr_key: str) -> Any:
    """A key's value: inside a call of an `AutoParallel`, that Cell's."""
    return _in_force.get()[attr_key]


def reset_auto_parallel_context() -> None:
    _parallel.chosen.clear()
    _parallel.plan_files.clear()
    TIMEOUT.chosen = None
    _options_of.cache_clear()


def set_ps_context(**settings: Any) -> None:
    """Refuses `enable_ps=True`: autopar has no parameter server."""
    if settings.get("enable_ps"):
        raise NotImplementedError(
            "autopar has no parameter server. Leave out enable_ps, and use parallel_mode='auto_parallel', which "
            "shards large tables over the ranks."
        )
    _parameter_server.update(settings)


def get_ps_context(attr_key: str) -> Any:
    return _parameter_server[attr_key]


def reset_ps_context() -> None:
    _parameter_server.chosen.clear()


@contextmanager
def _using(settings: _ParallelSettings | None) -> Iterator[None]:
    """Let all that reads the parallel context inside the block see `settings`, unless they are None."""
    token = _in_force.set(settings or _in_force.get())
    try:
        yield
    finally:
        _in_force.reset(token)


def _tensors_are_global() -> bool:
    return _options().tensors_are_global


def _ranks_are_replicas() -> bool:
    """Whether each rank trains its own copy of the model on its own batch."""
    return _options().is_replica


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


def _options() -> Options:
    return _options_of(_in_force.get())


def _options_for_data() -> Options:
    """Those of the calls that a dataset's batches are for. With no mode in the context, the latest AutoParallel's."""
    settings = _in_force.get()
    is_unset = settings is _parallel and "parallel_mode" not in settings.chosen
    return _options_of([settings, *_of_cells.values()][-1] if is_unset else settings)


def _schedule(settings: _ParallelSettings) -> ScheduleRequest:
    """The schedule that was asked for. MindSpore's default, 1F1B, counts only if the script names it."""
    name = settings.chosen.get("pipeline_scheduler", "auto")
    name, chunks = keys.NEAREST_SCHEDULES.get(name, name), settings["pipeline_chunks"]
    if settings["pipeline_interleave"] and name in ("auto", "1f1b"):
        name = "interleaved"
    return ScheduleRequest(None if name == "auto" else name, chunks)


@functools.cache
def _options_of(settings: _ParallelSettings) -> Options:
    recompute = None if settings["recompute"] == "auto" else settings["recompute"]
    job = Options(
        settings["device_num"],
        settings["global_rank"],
        memory_limit=keys.limit_in_bytes(settings["memory_limit"]),
        micro_batches=None if (count := settings["grad_accumulation_step"]) == "auto" else count,
        layout=ParallelLayout(stages=1, recompute=recompute),
        runs_on=_device(),
    )
    if settings["parallel_mode"] == ParallelMode.STAND_ALONE:
        return job
    job = job._replace(parameter_broadcast=settings["parameter_broadcast"])
    if settings["parallel_mode"] in _REPLICA_MODES:
        return job._replace(is_replica=True)
    cluster, dataset = settings["cluster"], settings["dataset_strategy"]
    return job._replace(
        tensors_are_global=True,
        full_batch=settings.chosen.get("full_batch"),
        cluster=cluster and os.fspath(cluster),
        strategy=settings["strategy"],
        layout=job.layout._replace(
            **{name: settings[key] for name, key in keys.DEGREE_KEYS.items()},
            stages=settings.chosen.get("pipeline_stages", 1 if job.micro_batches == 1 else None),
            zero=settings["zero"],
        ),
        framework=settings["framework"],
        schedule=_schedule(settings),
        input_slices=tuple(map(keys.as_input_sharding, dataset)) if isinstance(dataset, tuple) else (),
        shards_optimizer=settings["enable_parallel_optimizer"],
        load_from=settings.plan_files.get("strategy_ckpt_load_file"),
        save_to=settings.plan_files.get("strategy_ckpt_save_file") if LAUNCH.rank == 0 else None,
    )


# Here and not in `init()`: a script may forget that, or fail before it.
if LAUNCH.ranks > 1:
    share_cores()
    shutdown.end_job_on_exception()
