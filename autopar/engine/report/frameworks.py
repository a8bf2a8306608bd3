"""A layout as the settings of Megatron-LM or torchtitan."""

import itertools
from typing import Any

import tomli_w

from ..planner.nearest_layout import NearestLayout
from ..planner.pipeline.plan import Plan
from ..sharding.layout import Framework


def settings_for(
    framework: Framework, plan: Plan, nearest: NearestLayout, rows: int, length: int | None
) -> str:
    """The settings of the parallelism, the batch and the recomputation. Those of the model are the user's."""
    return (_megatron if framework == "megatron" else _torchtitan)(plan, nearest, rows, length)


def _megatron(plan: Plan, nearest: NearestLayout, rows: int, length: int | None) -> str:
    """Command-line arguments. Megatron-LM gives the ranks that are left to data parallelism."""
    layout, chunks = nearest.layout, plan.schedule.chunks
    layers = plan.layers_per_chunk() if plan.stage_count > 1 else []
    is_even = len(set(layers)) <= 1
    arguments = {
        "tensor-model-parallel-size": layout.tensor,
        "sequence-parallel": layout.tensor != 1,
        "context-parallel-size": layout.context,
        "pipeline-model-parallel-size": layout.stages,
        "num-virtual-stages-per-pipeline-rank": is_even and chunks > 1 and chunks,
        "pipeline-model-parallel-layout": not is_even
        and f"'E{'|'.join(f't*{count}' * bool(count) for count in layers)}L'",
        "expert-model-parallel-size": layout.expert != 1 and layout.expert,
        "use-distributed-optimizer": bool(layout.zero),
        "overlap-grad-reduce": layout.data != 1,
        "overlap-param-gather": layout.data != 1 and bool(layout.zero),
        "micro-batch-size": nearest.micro_batch,
        "global-batch-size": rows,
        "seq-length": length,
        "recompute-granularity": layout.recompute != "none" and layout.recompute,
        "recompute-method": layout.recompute == "full" and "uniform",
        "recompute-num-layers": layout.recompute == "full" and 1,
    }
    return " \\\n".join(
        f"--{name}" if value is True else f"--{name} {value}" for name, value in arguments.items() if value
    )


def _torchtitan(plan: Plan, nearest: NearestLayout, rows: int, length: int | None) -> str:
    """Tables of its TOML job config."""
    layout, is_pipeline = nearest.layout, plan.stage_count > 1
    parallelism: dict[str, Any] = {
        "data_parallel_replicate_degree": 1 if layout.zero else layout.data,
        "data_parallel_shard_degree": layout.data if layout.zero else 1,
        "fsdp_reshard_after_forward": "always" if layout.zero == 3 else "never",
        "tensor_parallel_degree": layout.tensor,
        "context_parallel_degree": layout.context,
        "pipeline_parallel_degree": layout.stages,
    }
    if layout.expert != 1:
        parallelism |= {
            "expert_parallel_degree": layout.expert,
            "expert_tensor_parallel_degree": layout.tensor,
        }
    if is_pipeline:
        names = {"1f1b": "1F1B", "interleaved": "Interleaved1F1B", "zero_bubble": "InterleavedZeroBubble"}
        parallelism |= {
            "pipeline_parallel_schedule": names[plan.schedule.name],
            "pipeline_parallel_microbatch_size": nearest.micro_batch,
            "module_fqns_per_model_part": _modules(plan.layers_per_chunk()),
        }
    # A pipeline cuts the local batch into micro-batches. Without one, local batches are accumulated.
    local = nearest.micro_batch * (nearest.micro_batches if is_pipeline else 1)
    training = {"local_batch_size": local, "global_batch_size": rows} | (
        {"seq_len": length} if length else {}
    )
    checkpointing = {"mode": layout.recompute} | (
        {"selective_ac_option": "op"} if layout.recompute == "selective" else {}
    )
    return tomli_w.dumps(
        {"training": training, "parallelism": parallelism, "activation_checkpoint": checkpointing}
    ).strip()


def _modules(layers: list[int]) -> list[list[str]]:
    """The modules of each virtual stage, by their names in torchtitan's Llama."""
    bounds = itertools.pairwise(itertools.accumulate(layers, initial=0))
    parts = [[f"layers.{index}" for index in range(*bound)] for bound in bounds]
    parts[0].insert(0, "tok_embeddings")
    parts[-1] += "norm", "output"
    return parts
