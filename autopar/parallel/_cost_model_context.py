"""The coefficients of MindSpore's cost model, which old scripts set. Ours come from the cluster file."""

from typing import Any

from .._keys import Key, Settings, inert

_context = Settings(
    "set_cost_model_context",
    {
        "run_phase": Key(0, (0, 1), works=False),
        **inert(
            costmodel_allreduce_fusion_algorithm=0,
            costmodel_allreduce_fusion_allreduce_bandwidth=0.1,
            costmodel_allreduce_fusion_allreduce_inherent_time=0.1,
            costmodel_allreduce_fusion_computation_time_parameter=0.1,
            costmodel_allreduce_fusion_tail_percent=0.1,
            costmodel_allreduce_fusion_tail_time=0.1,
            costmodel_allreduce_fusion_times=0,
            costmodel_alpha=1.0,
            costmodel_beta=400.0,
            costmodel_communi_bias=1024.0,
            costmodel_communi_const=3072.0,
            costmodel_communi_threshold=2048.0,
            costmodel_gamma=0.001,
            device_memory_capacity=float(16 << 30),
            multi_subgraphs=False,
            single_loop=True,
        ),
    },
)


def set_cost_model_context(**settings: Any) -> None:
    _context.update(settings)


def get_cost_model_context(attr_key: str) -> Any:
    return _context[attr_key]


def reset_cost_model_context() -> None:
    _context.chosen.clear()


def _set_multi_subgraphs(multi_subgraph: bool = True) -> None:
    set_cost_model_context(multi_subgraphs=multi_subgraph)


def _get_multi_subgraphs() -> bool:
    return _context["multi_subgraphs"]


def _set_algo_single_loop(single_loop: bool = True) -> None:
    set_cost_model_context(single_loop=single_loop)


def _get_algo_single_loop() -> bool:
    return _context["single_loop"]
