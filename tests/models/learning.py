"""A pretrained model's logits, loss and gradients. As a script it saves those of sharded models."""

import sys
from pathlib import Path

import numpy as np

import autopar
from autopar import Tensor, communication, models, nn, ops
from autopar.models.naming import unstacked


class Learning(nn.Cell):
    def __init__(self, model):
        super().__init__(auto_prefix=False)
        self.model = model

    def loss(self, ids):
        logits, load = self.model.logits_and_load(ids)
        loss = ops.cross_entropy(logits[:, :-1].reshape(-1, logits.shape[-1]), ids[:, 1:].reshape(-1))
        return loss if load is None else loss + self.model.balancing_weight * nn.balancing_loss(load), logits

    def construct(self, ids):
        return autopar.value_and_grad(self.loss, None, self.model.trainable_params(), has_aux=True)(ids)


def results(model, ids):
    (loss, logits), gradients = Learning(model)(Tensor(ids))
    named = zip(model.trainable_params(), gradients, strict=True)
    found = dict(unstacked((parameter.name, gradient.asnumpy()) for parameter, gradient in named))
    return found | {"loss": loss.asnumpy(), "logits": logits.asnumpy()}


if __name__ == "__main__":
    communication.init()
    root = Path(sys.argv[1])
    for kind, strategy in (case.split(":") for case in sys.argv[2:]):
        autopar.set_auto_parallel_context(
            parallel_mode="auto_parallel",
            device_num=communication.get_group_size(),
            full_batch=True,
            strategy=strategy,
        )
        found = results(models.from_pretrained(root / kind), np.load(root / "ids.npy"))
        if communication.get_rank() == 0:
            np.savez(root / f"{kind}:{strategy}.npz", **found)
