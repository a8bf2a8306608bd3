"""An image classifier in MindSpore 2's style: two pipeline stages, each with data and tensor parallelism.

    autopar run -n 8 examples/pipeline.py

It draws its own images, of a bright row or column in noise, and needs Pillow. One rank prints the same losses.
"""

import numpy as np

import autopar as ms
from autopar import dataset, nn
from autopar.communication import get_group_size, get_rank, init
from autopar.dataset import vision
from autopar.parallel import Layout
from autopar.parallel.auto_parallel import AutoParallel

MICRO_BATCHES = 4


class Network(nn.Cell):
    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.flatten = nn.Flatten()
        self.up, self.down = nn.Dense(3 * 8 * 8, 64, activation="relu"), nn.Dense(64, 32)
        self.head = nn.Dense(32, 2)
        # Megatron-LM's pair: one weight is sharded by its outputs, and the next by its inputs.
        self.up.matmul.shard((layout("dp", "None"), layout("mp", "None")))
        self.down.matmul.shard((layout("dp", "mp"), layout("None", "mp")))

    def construct(self, images: ms.Tensor) -> ms.Tensor:
        return self.head(self.down(self.up(self.flatten(images))))


def batches() -> dataset.Dataset:
    random = np.random.default_rng(0)
    images, labels = random.integers(0, 100, (256, 16, 16, 3), np.uint8), random.integers(0, 2, 256, np.int32)
    for image, label in zip(images, labels, strict=True):
        image.swapaxes(0, label)[random.integers(16)] = 255
    data = dataset.NumpySlicesDataset({"image": images, "label": labels}, shuffle=False)
    transforms = [vision.Resize((8, 8)), vision.Normalize([64] * 3, [64] * 3), vision.HWC2CHW()]
    return data.map(transforms, "image").batch(32)


def main() -> None:
    init()
    net = Network(Layout((max(get_group_size() // 4, 1), 2), ("dp", "mp")))
    optimizer = nn.Adam(net.trainable_params(), 1e-3)
    stages = {"_backbone.up": 0, "_backbone.down": 1, "_backbone.head": 1}
    loss = nn.Pipeline(nn.WithLossCell(net, nn.CrossEntropyLoss()), MICRO_BATCHES, stages)
    loss_and_gradients = ms.value_and_grad(loss, None, optimizer.parameters)
    average = nn.PipelineGradReducer(optimizer.parameters, scale_sense=MICRO_BATCHES)

    def train_step(images: ms.Tensor, labels: ms.Tensor) -> ms.Tensor:
        total, gradients = loss_and_gradients(images, labels)
        optimizer(average(gradients))
        return total / MICRO_BATCHES

    step = AutoParallel(train_step, parallel_mode="semi_auto")
    step.dataset_strategy("full_batch")
    step.pipeline(stages=2)
    data = batches()
    for epoch in range(3):
        losses = [step(images, labels).item() for images, labels in data]
        if get_rank() == 0:
            print(f"epoch {epoch}: loss {np.mean(losses):.6f}")


if __name__ == "__main__":
    main()
