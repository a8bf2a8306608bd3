"""Joining the blocks that ranks hold of a Parameter by hand, as old scripts do. Checkpoints need none of it."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..common.parameter import Parameter
from ..engine.ir.types import region_shape, region_slices
from ..engine.plan_file.format import saved_shardings


def build_searched_strategy(strategy_filename: str | os.PathLike[str]) -> dict[str, Any]:
    """By name, how a file from `strategy_ckpt_save_file` cuts each Parameter. For `merge_sliced_parameter`."""
    return saved_shardings(strategy_filename)


def merge_sliced_parameter(
    sliced_parameters: Sequence[Parameter], strategy: Mapping[str, Any] | None = None
) -> Parameter:
    """The whole Parameter, from each rank's block of it in rank order. Without `strategy`, they are its rows."""
    if not isinstance(sliced_parameters, list | tuple) or not all(
        isinstance(block, Parameter) for block in sliced_parameters
    ):
        raise TypeError(f"'sliced_parameters' should be a list of Parameters, but got {sliced_parameters!r}")
    if len(kinds := {(block.name, block.dtype) for block in sliced_parameters}) != 1:
        raise ValueError(f"the blocks should be of one Parameter, but their names and dtypes are {kinds}")
    first, blocks = sliced_parameters[0], [block.asnumpy() for block in sliced_parameters]
    whole = _placed(first.name, blocks, strategy) if strategy else np.concatenate(blocks)
    return Parameter(
        whole, first.name, first.requires_grad, first.layerwise_parallel, first.parallel_optimizer
    )


def _placed(name: str, blocks: Sequence[np.ndarray], strategy: Mapping[str, Any]) -> np.ndarray:
    if name not in strategy:
        raise KeyError(f"the strategy has no Parameter '{name}'")
    shape, sharding = strategy[name]
    if len(blocks) != sharding.mesh.size:
        raise ValueError(
            f"the strategy is for {sharding.mesh.size} ranks, but '{name}' has {len(blocks)} blocks"
        )
    whole = np.empty(shape, blocks[0].dtype)
    for rank, block in enumerate(blocks):
        # In the automatic modes a rank that reads a Parameter gets all of it.
        region = tuple(map(range, shape)) if block.shape == shape else sharding.region(shape, rank)
        if block.shape != region_shape(region):
            raise ValueError(
                f"rank {rank}'s block of '{name}' should have shape {region_shape(region)}, but has {block.shape}"
            )
        whole[region_slices(region)] = block
    return whole
