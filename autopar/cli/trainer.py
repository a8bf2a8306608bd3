"""What each rank of `autopar train` runs: `python -m autopar.cli.trainer FOLDER`."""

import math
import sys
import time
from pathlib import Path

import numpy as np

from .. import communication, context, nn, ops, parallel
from ..common.dtype import float32
from ..common.seed import set_seed
from ..common.tensor import Tensor
from ..models import GPT
from .job import Job, Sample, Train, load_job
from .run_folder import Metrics, RunFolder
from .text_data import IGNORED, VOCABULARY, TextData


class NextTokenLoss(nn.Cell):
    """In nats, averaged over the labels that count."""

    def construct(self, logits: Tensor, labels: Tensor) -> Tensor:
        return ops.cross_entropy(
            logits.reshape(-1, logits.shape[-1]), labels.reshape(-1), ignore_index=IGNORED
        )


class WarmUpAndDecay(nn.Cell):
    """A learning rate that climbs in a straight line to its peak, and falls in one towards zero."""

    def __init__(self, train: Train) -> None:
        super().__init__()
        self.peak, self.steps = train.learning_rate, train.steps
        self.peak_step = max(1, round(train.warmup * train.steps))

    def construct(self, steps_taken: Tensor) -> Tensor:
        taken = steps_taken.astype(float32)
        rising, falling = (
            (taken + 1) / self.peak_step,
            (self.steps - taken) / (self.steps - self.peak_step + 1),
        )
        return self.peak * ops.minimum(rising, falling)


def build(job: Job) -> tuple[GPT, nn.Cell, nn.Cell]:
    """The model, its loss, and a step of training. No weight is drawn until something runs."""
    set_seed(job.train.seed)
    sizes = job.model
    model = GPT(
        vocabulary=VOCABULARY,
        context=sizes.context,
        layers=sizes.layers,
        width=sizes.width,
        heads=sizes.heads,
        dropout=sizes.dropout,
    )
    loss = nn.WithLossCell(model, NextTokenLoss())
    weights = model.trainable_params()
    groups = [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": job.train.weight_decay},
        {"params": [weight for weight in weights if weight.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = nn.AdamW(groups, WarmUpAndDecay(job.train), beta2=0.99)
    return model, loss, nn.TrainOneStepCell(loss, optimizer).set_train()


def held_out_loss(loss: nn.Cell, data: TextData) -> float:
    loss.set_train(False)
    total = sum(
        float(loss(inputs, labels)) * int((labels != IGNORED).sum())
        for inputs, labels in data.held_out_batches()
    )
    loss.set_train()
    return total / (len(data.held_out) - 1)


def generate(model: GPT, sample: Sample, seed: int) -> str:
    """The prompt, and how the model goes on from it."""
    model.set_train(False)
    random = np.random.default_rng(seed)
    text = bytearray(b"\n" + sample.prompt.encode())
    for _ in range(sample.length):
        recent = text[-model.context :]
        window = np.zeros(
            (1, model.context), np.int32
        )  # one shape, so one graph: later tokens change nothing
        window[0, : len(recent)] = recent
        logits = model(window).asnumpy()[0, len(recent) - 1]
        text.append(np.argmax(logits + sample.temperature * random.gumbel(size=len(logits))))
    return text[1:].decode(errors="replace")


def train(job: Job, folder: RunFolder) -> int:
    """Gives the exit status."""
    communication.init()
    is_writer = communication.get_rank() == 0
    context.set_auto_parallel_context(
        parallel_mode="auto_parallel",
        device_num=communication.get_group_size(),
        full_batch=True,
        strategy=job.parallel.strategy,
        cluster=job.parallel.cluster or None,
    )
    data = TextData(job)
    model, loss, take_step = build(job)
    plan = parallel.plan(take_step, *data.training_batch(1))
    if is_writer:
        folder.write(folder.plan, f"{plan}\n")  # its first paragraph is the summary
    for step in range(1, job.train.steps + 1):
        started = time.perf_counter()
        latest = float(take_step(*data.training_batch(step)))
        metrics = Metrics(step, latest, time.perf_counter() - started)
        if math.isfinite(latest) and (step % job.train.eval_every == 0 or step == job.train.steps):
            metrics.eval_loss = latest = held_out_loss(loss, data)
        if is_writer:
            folder.append_metrics(metrics)
        if not math.isfinite(latest):
            if is_writer:
                advice = "Try a lower train.learning_rate."
                print(
                    f"The loss is no longer finite: it is {latest} at step {step}. {advice}", file=sys.stderr
                )
            return 1
    text = generate(model, job.sample, job.train.seed)
    if is_writer:
        folder.write(folder.sample, text)
    return 0


if __name__ == "__main__":
    run = RunFolder(Path(sys.argv[1]))
    sys.exit(train(load_job(run.config), run))
