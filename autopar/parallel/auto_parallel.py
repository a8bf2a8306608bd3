"""`AutoParallel`: parallel settings that belong to one Cell or function, and not to the process."""

import os
from collections.abc import Callable
from typing import Any

from .. import context
from .._keys import warn_of_no_effect
from ..common.api import OtherSettings
from ..engine.capture.convert import convert
from ..engine.ir.builder import is_tracing
from ..engine.ir.origin import user_line
from ..engine.plan_file.format import PlanFile
from ..nn.cell import Cell
from ..ops._settings import choice, typed

__all__ = ["AutoParallel"]

Path = str | os.PathLike[str]

_MODES = {
    "semi_auto": {"parallel_mode": "semi_auto_parallel"},
    "sharding_propagation": {"parallel_mode": "auto_parallel", "search_mode": "sharding_propagation"},
    "recursive_programming": {"parallel_mode": "auto_parallel"},
}
_PRESETS = {"level1": {}, "level2": {"strategy": "zero2"}, "level3": {"strategy": "zero3"}}
_NOT_INHERITED = (
    "dataset_strategy",
    "enable_parallel_optimizer",
    "full_batch",
    "pipeline_chunks",
    "pipeline_interleave",
    "pipeline_scheduler",
    "pipeline_stages",
    "strategy_ckpt_load_file",
    "strategy_ckpt_save_file",
)


class AutoParallel(Cell):
    """A Cell or function that is compiled and sharded by settings of its own, whatever the context's mode is.

    A `Model`, Cell or compiled function around it takes them too. The context still gives `device_num`, `cluster`,
    `memory_limit`, `strategy` and the other keys for which there is no method. The three modes run one search.
    """

    def __init__(self, network: Callable[..., Any], parallel_mode: str = "semi_auto") -> None:
        super().__init__(auto_prefix=False)
        if not callable(network):
            raise TypeError(
                f"For 'AutoParallel', 'network' should be a Cell or a function, but got {network!r}"
            )
        self.network = network
        settings = context._ParallelSettings("AutoParallel", context._parallel, _NOT_INHERITED)
        settings.choose(**_MODES[choice("parallel_mode", parallel_mode, _MODES)])
        context._of_cells[self] = settings  # not an attribute, which every call would check for changes
        self._saved_to: dict[str, Path] = {}

    def _parallel_settings(self) -> context._ParallelSettings:
        return context._of_cells[self]

    _own = property(_parallel_settings)

    def __getstate__(self) -> tuple[dict[str, Any], context._ParallelSettings]:
        return vars(self), self._own

    def __setstate__(self, state: tuple[dict[str, Any], context._ParallelSettings]) -> None:
        vars(self).update(state[0])
        context._of_cells[self] = state[1]

    def construct(self, *args: Any, **kwargs: Any) -> Any:
        if context._options() != context._options_of(self._own):
            if not is_tracing():
                raise RuntimeError(
                    "{}:{}: an AutoParallel can't be differentiated op by op. Give it the function that takes the "
                    "gradient, or decorate that with jit.".format(*user_line())
                )
            raise OtherSettings(self._own)
        return convert(self.network)(*args, **kwargs)

    def dataset_strategy(self, config: str | tuple[Any, ...]) -> None:
        """What a rank passes: "full_batch", its rows ("data_parallel"), or each input's block by counts or a Layout."""
        self._own.choose(dataset_strategy=config)

    def pipeline(
        self,
        stages: int = 1,
        output_broadcast: bool = False,
        interleave: bool = False,
        scheduler: str = "1f1b",
        chunks: int | None = None,
    ) -> None:
        """Run in so many stages, by "1f1b", "interleaved", "zero_bubble" or "auto". Every rank gets the result."""
        self._own.choose(
            pipeline_stages=stages,
            pipeline_result_broadcast=output_broadcast,
            pipeline_interleave=interleave,
            pipeline_scheduler=scheduler,
            pipeline_chunks=chunks,
        )

    def layout(
        self,
        *,
        data: int | None = None,
        tensor: int | None = None,
        context: int | None = None,
        expert: int | None = None,
        zero: int | None = None,
        recompute: str = "auto",
    ) -> None:
        """Pin degrees of parallelism, the stage of ZeRO, or what is recomputed. The rest is searched."""
        self._own.choose(
            data_parallel=data,
            tensor_parallel=tensor,
            context_parallel=context,
            expert_parallel=expert,
            zero=zero,
            recompute=recompute,
        )

    def get_pipeline_stages(self) -> int:
        return self._own["pipeline_stages"]

    def hsdp(self, shard_size: int = -1, threshold: int = 64, optimizer_level: str = "level1") -> None:
        """Shard the optimizer's state fully. "level2" and "level3" also choose the presets `zero2` and `zero3`."""
        preset = _PRESETS[choice("optimizer_level", optimizer_level, _PRESETS)]
        if typed("threshold", threshold, int) != 64:
            warn_of_no_effect(f"hsdp(threshold={threshold})", ", which shards state of any size")
        self._own.choose(enable_parallel_optimizer=True, optimizer_weight_shard_size=shard_size, **preset)

    def load_param_strategy_file(self, file_path: Path) -> None:
        """Follow a saved plan. One file holds the shardings of both Parameters and ops."""
        self._own.choose(strategy_ckpt_load_file=file_path)

    load_operator_strategy_file = load_param_strategy_file

    def save_param_strategy_file(self, file_path: Path) -> None:
        """Have rank 0 write the plan to this file when it compiles."""
        self._save("parameters", file_path)

    def save_operator_strategy_file(self, file_path: Path) -> None:
        self._save("ops", file_path)

    def _save(self, kind: str, path: Path) -> None:
        self._own.choose(strategy_ckpt_save_file=path)
        self._saved_to[kind] = path
        paths = list(filter(None, self._saved_to.values()))
        self._own.plan_files["strategy_ckpt_save_file"] = PlanFile(*paths) if paths else None

    def disable_strategy_file_only_for_trainable_params(self) -> None:
        """Changes nothing: a plan file has all Parameters."""

    def no_init_parameters_in_compile(self) -> None:
        """Changes nothing: compiling draws no values."""

    def enable_gradients_mean(self) -> None:
        """Changes no result: gradients are those of the whole batch either way."""
        self._own.choose(gradients_mean=True)

    def comm_fusion(self, config: dict[str, Any] | None) -> None:
        if config is not None:
            self._own.choose(comm_fusion=config)

    def enable_fp32_communication(self) -> None:
        self._own.choose(force_fp32_communication=True)

    def disable_gradient_fp32_sync(self) -> None:
        self._own.choose(gradient_fp32_sync=False)

    def disable_loss_repeated_mean(self) -> None:
        self._own.choose(loss_repeated_mean=False)

    def set_group_ckpt_save_file(self, file_path: str) -> None:
        self._own.choose(group_ckpt_save_file=file_path)

    def print_local_norm(self) -> None:
        self._own.choose(dump_local_norm=True)

    def dump_local_norm(self, file_path: str) -> None:
        self._own.choose(dump_local_norm_path=file_path)

    def enable_device_local_norm(self) -> None:
        self._own.choose(dump_device_local_norm=True)

    def transformer_opt(self, file_path: str) -> None:
        warn_of_no_effect("transformer_opt", ": it tunes Ascend's kernels")
