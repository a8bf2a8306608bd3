"""One process of a contender in `benchmarks.finetuning`. It takes a step each time that it is told to."""

import json
import os
import resource
import sys
import time
import tomllib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from . import jobs
from .contenders import Contender

CONFIG = Path(__file__).parents[1] / "configs/finetune-gpt2.toml"

Step = Callable[[np.ndarray, np.ndarray], float]


def _adapters(parameters: Mapping[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    """Values for LoRA's first matrices that depend only on their shapes, so that every contender starts alike."""
    for name, parameter in parameters.items():
        if ".lora_A." in name:
            values = np.random.default_rng(0).uniform(-1, 1, parameter.shape) / parameter.shape[1] ** 0.5
            yield name, values.astype(np.float32)


def with_autopar(contender: Contender, changes: list[str]) -> Step:
    """The very step of `autopar train`."""
    from autopar import communication
    from autopar.cli.config import load_job
    from autopar.cli.training.build import build, use_devices

    job = load_job(CONFIG, [*changes, "train.warmup=0", "train.decay=none"])
    communication.init()
    use_devices(job.parallel, contender.ranks, job.train.accumulate)
    model, _, take_step = build(job)
    for name, values in _adapters(parameters := model.parameters_dict()):
        parameters[name].set_data(values)
    return lambda inputs, labels: float(take_step(inputs, labels)["loss"])


def with_transformers(contender: Contender, config: dict[str, Any]) -> Step:
    import torch
    import transformers

    torch.set_num_threads(contender.threads)
    train = config["train"]
    is_mixed, rank = config["model"]["dtype"] == "bfloat16", config["lora"]["rank"]
    # Evaluation mode only turns dropout off. As in autopar, only frozen weights are stored in 16 bits.
    model = transformers.AutoModelForCausalLM.from_pretrained(
        config["model"]["pretrained"], dtype=torch.bfloat16 if is_mixed and rank else torch.float32
    ).eval()
    if rank:
        import peft

        model = peft.get_peft_model(
            model, peft.LoraConfig(r=rank, lora_alpha=16, target_modules="all-linear")
        )
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    for name, values in _adapters(dict(model.named_parameters())):
        model.get_parameter(name).data.copy_(torch.tensor(values))
    groups = [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": train["weight_decay"]},
        {"params": [weight for weight in weights if weight.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, train["learning_rate"], (0.9, 0.99), fused=True)

    def loss_of(inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=is_mixed):
            logits = model(inputs, use_cache=False).logits
            return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    forward = torch.compile(loss_of) if contender.method == "compile" else loss_of

    def step(inputs: np.ndarray, labels: np.ndarray) -> float:
        optimizer.zero_grad()
        loss = forward(torch.tensor(inputs), torch.tensor(labels).long())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, train["clip_norm"], foreach=True)
        optimizer.step()
        return loss.item()

    return step


def main() -> None:
    contender, changes = Contender(*json.loads(sys.argv[1])), json.loads(sys.argv[2])
    jobs.take_cores(contender.threads)
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    config = tomllib.loads(CONFIG.read_text()) | {"lora": {"rank": 0}}
    config["model"].setdefault("dtype", "float32")
    for key, _, value in (change.partition("=") for change in changes):
        section, name = key.split(".")
        config[section][name] = type(config[section][name])(value)
    is_ours = contender.framework == "autopar"
    train = with_autopar(contender, changes) if is_ours else with_transformers(contender, config)

    def step(number: int) -> list[float]:
        shape = config["train"]["batch"], config["model"]["context"] + 1
        tokens = np.random.default_rng(number).integers(0, 32_000, shape, np.int32)
        started = time.perf_counter()
        loss = train(tokens[:, :-1], tokens[:, 1:])
        rate = tokens[:, 1:].size / (time.perf_counter() - started)
        return [loss, rate, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]

    jobs.serve(Path(sys.argv[3]), step)


if __name__ == "__main__":
    main()
