"""What each rank of `autopar train` runs: `python -m autopar.cli.trainer FOLDER`."""

import math
import sys
import time
from pathlib import Path

import numpy as np

from .. import communication, context, nn, parallel
from ..engine.planner import DoesNotFit, StrategyError, load_cluster
from ..engine.runtime.capacity import own_memory
from ..models import GPT, Llama
from .job import Job, Sample, load_job
from .network import build, use_devices
from .run_folder import Metrics, RunFolder
from .text_data import IGNORED, VOCABULARY, TextData


def held_out_loss(loss: nn.Cell, data: TextData) -> float:
    loss.set_train(False)
    total = sum(
        float(loss(inputs, labels)) * int((labels != IGNORED).sum())
        for inputs, labels in data.held_out_batches()
    )
    loss.set_train()
    return total / (len(data.held_out) - 1)


def generate(model: GPT | Llama, sample: Sample, seed: int) -> str:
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
        logits = model(window).asnumpy()[0, len(recent) - 1, :VOCABULARY]
        text.append(np.argmax(logits + sample.temperature * random.gumbel(size=len(logits))))
    return text[1:].decode(errors="replace")


def _heed_real_memory(job: Job) -> None:
    """A cluster file may describe larger devices than the ones that the job runs on."""
    stated = load_cluster(job.parallel.cluster).device.memory_bytes if job.parallel.cluster else None
    if stated and not job.parallel.memory_limit:
        context.set_auto_parallel_context(memory_limit=min(stated, own_memory()))


def train(job: Job, folder: RunFolder) -> int:
    """Gives the exit status."""
    communication.init()
    is_writer = communication.get_rank() == 0
    use_devices(job.parallel, communication.get_group_size())
    _heed_real_memory(job)
    data = TextData(job)
    model, loss, take_step = build(job)
    try:
        plan = parallel.plan(take_step, *data.training_batch(1))
    except (DoesNotFit, StrategyError) as error:
        if is_writer:
            print(f"The job can't be planned: {error}", file=sys.stderr)
        return 1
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
