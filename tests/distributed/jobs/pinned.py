"""Pinned layouts train a small language model to the losses and weights of one rank."""

import os
import sys
from pathlib import Path

import numpy as np
from harness import alone, close, run_checks, set_mode

from autopar import Tensor, nn, ops, parallel
from autopar.engine.planner.nearest_layout import nearest_layout
from autopar.engine.sharding.layout import RECOMPUTE_MODES, ParallelLayout
from autopar.models import GPT, Llama

EXHAUSTIVE = bool(os.environ.get("AUTOPAR_TEST_ALL"))
TOKENS = np.random.default_rng(0).integers(0, 22, (4, 17), np.int32)
BATCH = Tensor(TOKENS[:, :-1]), Tensor(TOKENS[:, 1:])
SIZES = {"vocabulary": 22, "context": 16, "layers": 2, "width": 16, "heads": 4, "mlp_width": 24}
MODELS = {
    "llama": lambda: Llama(**SIZES, kv_heads=2),
    "gpt": lambda: GPT(**SIZES, dropout=0.1, tie_embeddings=True),
    "mixtral": lambda: Llama(**SIZES, experts=4, top_k=2),
}
ORACLES = {}


class Loss(nn.Cell):
    def construct(self, logits, labels):
        return ops.cross_entropy(logits.swapaxes(1, 2), labels)


def trained(family):
    model = MODELS[family]()
    step = nn.TrainOneStepCell(
        nn.WithLossCell(model, Loss()), nn.Momentum(model.trainable_params(), 0.1, 0.9)
    )
    losses = tuple(step.set_train()(*BATCH).asnumpy() for _ in range(3))
    weights = np.concatenate([weight.asnumpy() for weight in model.trainable_params()], axis=None)
    return (*losses, weights), step


def trains(family, layout, is_pinned=True, **settings):
    if family not in ORACLES:
        ORACLES[family] = alone(trained, family)[0]
    keys = [f"{name}_parallel" for name in layout._fields[:4]] + ["pipeline_stages", "zero", "recompute"]
    set_mode(full_batch=True, **dict(zip(keys, layout, strict=True)) if is_pinned else {}, **settings)
    found, step = trained(family)
    close(found, ORACLES[family], 2e-5)
    nearest = nearest_layout(parallel.plan(step, *BATCH)._chosen)
    assert nearest.is_exact and nearest.layout == layout, nearest


def check_tensor_and_context():
    path, layout = Path(sys.argv[1], "plan.json"), ParallelLayout(1, 2, 2, 1, 1, 3, "full")
    trains("llama", layout, strategy_ckpt_save_file=path)
    if EXHAUSTIVE:
        trains("llama", layout, is_pinned=False, strategy_ckpt_load_file=path)


def check_experts_in_a_pipeline_with_searched_micro_batches():
    trains("mixtral", ParallelLayout(2, 1, 1, 2, 2, 2, "none"), grad_accumulation_step="auto")


def check_every_split_of_four_ranks():
    splits = [
        (2, 1, 2, 1),
        (4, 1, 1, 1),
        (1, 4, 1, 1),
        (1, 1, 4, 1),
        (1, 2, 1, 2),
        (1, 1, 2, 2),
        (2, 2, 1, 1),
    ]
    for index, (data, tensor, context, stages) in enumerate(splits if EXHAUSTIVE else splits[-1:], 1):
        for turn, family in enumerate(MODELS if EXHAUSTIVE else ["gpt"], index):
            zero, mode = turn % 4 * (data * context > 1), RECOMPUTE_MODES[turn % 3]
            layout = ParallelLayout(
                data, tensor, context, data if family == "mixtral" else 1, stages, zero, mode
            )
            trains(family, layout, grad_accumulation_step=stages)


run_checks(globals())
