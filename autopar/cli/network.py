"""From a job's config to its model and its step of training, which `train` runs and `plan` only compiles."""

from .. import context, nn, ops
from ..common import dtype
from ..common.dtype import float32
from ..common.seed import set_seed
from ..common.tensor import Tensor
from ..models import GPT, Llama
from .job import Job, Model, Parallel, Train
from .text_data import IGNORED


class NextTokenLoss(nn.Cell):
    """In nats, averaged over the labels that count."""

    def construct(self, logits: Tensor, labels: Tensor) -> Tensor:
        return ops.cross_entropy(
            logits.astype(float32).reshape(-1, logits.shape[-1]), labels.reshape(-1), ignore_index=IGNORED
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


def _model(sizes: Model) -> GPT | Llama:
    shared = {
        "vocabulary": sizes.vocabulary,
        "context": sizes.context,
        "layers": sizes.layers,
        "width": sizes.width,
        "heads": sizes.heads,
        "mlp_width": sizes.mlp_width,
        "tie_embeddings": sizes.tie_embeddings,
        "dtype": getattr(dtype, sizes.dtype),
    }
    if sizes.family == "llama":
        return Llama(**shared, kv_heads=sizes.kv_heads)
    return GPT(**shared, dropout=sizes.dropout)


def build(job: Job) -> tuple[GPT | Llama, nn.Cell, nn.Cell]:
    """The model, its loss, and a step of training. No weight is drawn until something runs."""
    set_seed(job.train.seed)
    model = _model(job.model)
    loss = nn.WithLossCell(model, NextTokenLoss())
    weights = model.trainable_params()
    groups = [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": job.train.weight_decay},
        {"params": [weight for weight in weights if weight.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = nn.AdamW(groups, WarmUpAndDecay(job.train), beta2=0.99)
    return model, loss, nn.TrainOneStepCell(loss, optimizer).set_train()


def use_devices(parallel: Parallel, devices: int) -> None:
    context.set_auto_parallel_context(
        parallel_mode="auto_parallel",
        device_num=devices,
        full_batch=True,
        strategy=parallel.strategy,
        cluster=parallel.cluster or None,
        memory_limit=parallel.memory_limit or None,
    )
