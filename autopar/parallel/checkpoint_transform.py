"""Converting checkpoints between plans. Each holds whole tensors and loads under any plan, so these only copy."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..common.parameter import Parameter
from ..engine.plan_file.format import merge_plan_files, saved_devices
from ..nn.cell import Cell
from ..train._conversion import (
    PathName,
    checkpoints_in,
    only_checkpoint,
    renamed,
    save_copies,
    suffix_of,
    whole_tensors,
)
from ..train.serialization import Prefixes, _refuse_key, load_checkpoint, load_param_into_net

__all__ = [
    "convert_checkpoint_by_rank",
    "convert_checkpoints",
    "load_distributed_checkpoint",
    "load_segmented_checkpoints",
    "merge_pipeline_strategys",
    "rank_list_for_convert",
    "rank_list_for_transform",
    "transform_checkpoint_by_rank",
    "transform_checkpoints",
    "unified_safetensors",
]


def merge_pipeline_strategys(src_strategy_dirs: PathName, dst_strategy_file: PathName) -> None:
    """Write one plan file from those in a folder. Rank 0's has all stages already."""
    folder, target = Path(src_strategy_dirs).expanduser(), Path(dst_strategy_file).expanduser()
    sources = sorted(path for path in folder.glob("*") if path.suffix in (".ckpt", ".json"))
    # What an earlier merge wrote there would hide the newer plans.
    if not (sources := [path for path in sources if path.resolve() != target.resolve()]):
        raise ValueError(f"{folder} has no plan file whose name ends in .ckpt or .json")
    merge_plan_files(sources, target)


def rank_list_for_transform(
    rank_id: int, src_strategy_file: PathName | None = None, dst_strategy_file: PathName | None = None
) -> list[int]:
    """The ranks whose files `transform_checkpoint_by_rank` needs: rank 0's, which is whole."""
    if src_strategy_file:
        saved_devices(src_strategy_file)  # MindSpore's own strategies, whose files hold slices, are refused.
    return [0]


def transform_checkpoint_by_rank(
    rank_id: int,
    checkpoint_files_map: Mapping[int, PathName],
    save_checkpoint_file_name: PathName,
    src_strategy_file: PathName | None = None,
    dst_strategy_file: PathName | None = None,
) -> None:
    """Copy the lowest rank's checkpoint to the new name."""
    if not checkpoint_files_map:
        raise ValueError("'checkpoint_files_map' should give a checkpoint for at least one rank")
    items = whole_tensors(checkpoint_files_map[min(checkpoint_files_map)], src_strategy_file)
    save_copies(items, [Path(save_checkpoint_file_name)])


def transform_checkpoints(
    src_checkpoints_dir: PathName,
    dst_checkpoints_dir: PathName,
    ckpt_prefix: str,
    src_strategy_file: PathName | None = None,
    dst_strategy_file: PathName | None = None,
    process_num: int = 1,
    output_format: str = "ckpt",
) -> None:
    """Write the whole checkpoint as `rank_N/{ckpt_prefix}N.ckpt`, for each rank N of `dst_strategy_file`."""
    ranks, suffix = saved_devices(dst_strategy_file) if dst_strategy_file else 1, suffix_of(output_format)
    save_copies(
        whole_tensors(only_checkpoint(src_checkpoints_dir), src_strategy_file),
        (Path(dst_checkpoints_dir, f"rank_{rank}", f"{ckpt_prefix}{rank}{suffix}") for rank in range(ranks)),
    )


convert_checkpoints, convert_checkpoint_by_rank = transform_checkpoints, transform_checkpoint_by_rank
rank_list_for_convert = rank_list_for_transform


def unified_safetensors(
    src_dir: PathName,
    src_strategy_file: PathName | None,
    dst_dir: PathName,
    merge_with_redundancy: bool = True,
    file_suffix: str | None = None,
    max_process_num: int = 64,
    choice_func: Callable[[str], str | bool] | None = None,
    split_dst_file: tuple[int, ...] = (),
) -> None:
    """Write the checkpoint as `part0.safetensors`. `choice_func` gives a tensor's new name, or whether to keep it."""
    items = whole_tensors(only_checkpoint(src_dir, file_suffix), src_strategy_file)
    save_copies(renamed(items, choice_func or str), [Path(dst_dir, "part0.safetensors")])


def load_distributed_checkpoint(
    network: Cell | None,
    checkpoint_filenames: Sequence[PathName] | None = None,
    predict_strategy: Any = None,
    train_strategy_filename: PathName | None = None,
    strict_load: bool = False,
    dec_key: bytes | None = None,
    dec_mode: str = "AES-GCM",
    format: str = "ckpt",
    unified_safetensors_dir: PathName | None = None,
    dst_safetensors_dir: PathName | None = None,
    rank_id: int | None = None,
    output_format: str = "safetensors",
    name_map: Mapping[str, str] | None = None,
    max_process_num: int = 64,
    return_param_dict: bool = False,
) -> Any:
    """Load the first of `checkpoint_filenames`, or what `unified_safetensors` wrote, into the network.

    Without a network, write it to `dst_safetensors_dir` as `rank_N/checkpoint_N`, for `rank_id` or for all ranks.
    """
    _refuse_key(dec_key)
    if not (
        unified_safetensors_dir or (checkpoint_filenames and isinstance(checkpoint_filenames, list | tuple))
    ):
        raise ValueError("give a list of 'checkpoint_filenames', or 'unified_safetensors_dir'")
    source = only_checkpoint(unified_safetensors_dir or (checkpoint_filenames or ())[0])
    items = renamed(whole_tensors(source, train_strategy_filename), (name_map or {}).get)
    loaded: dict[str, Any] = {
        name: item if isinstance(item, str) else Parameter(item, name) for name, item in items.items()
    }
    if return_param_dict:
        return loaded
    if network is not None:
        return not load_param_into_net(network, loaded, strict_load)[0]
    if not dst_safetensors_dir:
        raise ValueError("give a 'network' to load into, or 'dst_safetensors_dir' to write to")
    ranks = (
        range(saved_devices(predict_strategy) if predict_strategy else 1) if rank_id is None else [rank_id]
    )
    suffix = suffix_of(output_format)
    save_copies(
        items, (Path(dst_safetensors_dir, f"rank_{rank}", f"checkpoint_{rank}{suffix}") for rank in ranks)
    )
    return True


def load_segmented_checkpoints(
    ckpt_file_dir: PathName,
    net: Cell | None = None,
    strict_load: bool = False,
    filter_prefix: Prefixes = None,
    dec_key: bytes | None = None,
    dec_mode: str = "AES-GCM",
    specify_prefix: Prefixes = None,
    choice_func: Callable[[str], bool] | None = None,
) -> dict[str, Any]:
    """`load_checkpoint`, for all the checkpoints in a folder together."""
    loaded: dict[str, Any] = {}
    for path in checkpoints_in(ckpt_file_dir):
        loaded |= load_checkpoint(
            path, None, False, filter_prefix, dec_key, dec_mode, specify_prefix, choice_func
        )
    if net is not None:
        load_param_into_net(net, loaded, strict_load)
    return loaded
