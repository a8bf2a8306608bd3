"""Steps of DPO, with every setting of the optimizer, against the formulas in PyTorch."""

import copy
import math

import numpy as np
import peft
import pytest
import torch
import transformers
from msgspec.structs import replace

from autopar import context
from autopar.cli.config import JobConfig, Lora, Model, Train
from autopar.cli.data.batches import IGNORED
from autopar.cli.training.build import build, changed_by
from autopar.cli.training.evaluation import evaluate
from autopar.cli.training.resolving import completed
from tests.models import tiny

TRAIN = Train(
    objective="dpo",
    dpo_beta=0.3,
    steps=4,
    batch=4,
    learning_rate=0.01,
    min_learning_rate=0.004,
    warmup_steps=2,
    decay="cosine",
    beta1=0.7,
    beta2=0.8,
    clip_norm=0.5,
    weight_decay=0.0,
)
RATES = [0.005, 0.01, *(0.004 + 0.003 * (1 + math.cos(math.pi * third / 3)) for third in (1, 2))]


def pairs(seed):
    """Answers of many lengths after a shared prompt. The last pair is padding."""
    random = np.random.default_rng(seed)
    tokens = random.integers(37, size=(4, 2, 11), dtype=np.int32)
    tokens[:, 1, :4] = tokens[:, 0, :4]
    counts = (np.arange(10) >= 3) & (np.arange(10) < random.integers(5, 11, (4, 2, 1)))
    counts[3] = False
    return tokens[..., :-1], np.where(counts, tokens[..., 1:], IGNORED)


def dpo_in_torch(policy, reference, ids, labels):
    def log_likelihoods(model, side):
        logs = model(torch.tensor(ids[:3, side])).logits.log_softmax(-1)
        wanted = torch.tensor(labels[:3, side]).long()
        return (logs.gather(-1, wanted.clamp(min=0)[..., None])[..., 0] * (wanted >= 0)).sum(-1)

    chosen, rejected = (
        log_likelihoods(policy, side) - log_likelihoods(reference, side).detach() for side in (0, 1)
    )
    margins = TRAIN.dpo_beta * (chosen - rejected)
    return -torch.nn.functional.logsigmoid(margins).mean(), margins.detach()


@pytest.mark.parametrize("kind", ["full", "from an adapter, in micro-batches"])
def test_dpo_takes_pytorchs_steps(tmp_path, kind):
    tiny.save(tmp_path / "base", tiny.LLAMA | {"num_hidden_layers": 1})
    policy = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    job = JobConfig(model=Model(pretrained=str(tmp_path / "base")), train=TRAIN)
    if kind == "full":
        context.set_context(mode=context.PYNATIVE_MODE)
    else:
        torch.manual_seed(0)
        policy = peft.get_peft_model(
            policy, peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
        )
        policy.save_pretrained(tmp_path / "adapter")
        job = replace(job, lora=Lora(adapter=str(tmp_path / "adapter")))
        context.set_auto_parallel_context(grad_accumulation_step=2)
    _, objective, step = build(completed(job))
    reference, weights = copy.deepcopy(policy), [each for each in policy.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(weights, betas=(0.7, 0.8), weight_decay=0)
    for number, rate in enumerate(RATES):
        optimizer.zero_grad()
        loss, margins = dpo_in_torch(policy, reference, *pairs(number % 2))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights, TRAIN.clip_norm)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        got = {name: float(result) for name, result in step(*pairs(number % 2)).items()}
        accuracy = got.pop("reward_accuracy")
        assert not number or accuracy == pytest.approx((margins > 0).float().mean())
        expected = {"loss": loss.item(), "reward_margin": margins.mean().item(), "gradient_norm": norm.item()}
        assert got == pytest.approx(expected | {"learning_rate": rate}, rel=2e-3, abs=1e-5)
    assert got["loss"] < math.log(2) - 0.02

    context.set_context(mode=context.PYNATIVE_MODE)
    means, count = evaluate(objective, [pairs(5), pairs(6)])
    held_out = [dpo_in_torch(policy, reference, *pairs(seed))[0].item() for seed in (5, 6)]
    assert (means["loss"], count) == (pytest.approx(np.mean(held_out), rel=2e-3), 6)
    assert objective.model.training and not objective.reference.training
    copies = [each.name for each in changed_by(step) if each.name.startswith("reference.")]
    assert len(copies) == (0 if kind == "full" else 2)
