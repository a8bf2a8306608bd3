"""Pipelines give the numbers of one rank. On 4 ranks, in pipeline_uses, each also runs as 2 stages of 2."""

import numpy as np
from harness import RANK, RANKS, alone, close, held, noise, run_checks, set_mode

import autopar
from autopar import Parameter, nn, ops
from autopar.engine.runtime.shards import state_shard
from autopar.models import GPT

STAGE_COUNTS = sorted({RANKS, 2 if RANKS == 4 else RANKS})


def compare(run, **settings):
    expected = alone(run)
    for stages in STAGE_COUNTS:
        set_mode(**{"full_batch": True, "pipeline_stages": stages} | settings)
        close(run(), expected, 1e-4)
    return expected


def stages_of(parameter):
    return len(state_shard(parameter).placement.by_stage)


def stage_count():
    return autopar.get_auto_parallel_context("pipeline_stages")


def weights(net):
    return tuple(parameter.asnumpy() for parameter in net.get_parameters())


class Skipping(nn.Cell):
    """Its first layer's result goes to the last stage as well, and each layer has statistics and dropout."""

    def __init__(self):
        super().__init__()
        self.layers = nn.CellList(
            [
                nn.SequentialCell(
                    nn.Dense(6, 6, has_bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(p=0.2)
                )
                for _ in range(4)
            ]
        )
        for index, layer in enumerate(self.layers):
            layer.pipeline_stage = index * stage_count() // 4

    def construct(self, x):
        x = first = self.layers[0](x)
        for layer in self.layers[1:]:
            x = layer(x)
        return x * first


def check_stages_by_hand_with_a_skip_statistics_dropout_and_evaluation():
    def run():
        net = Skipping()
        micro_batches = nn.PipelineCell(nn.WithLossCell(net, nn.MSELoss()), 5)
        step = nn.TrainOneStepCell(micro_batches, nn.Momentum(net.trainable_params(), 0.02, 0.9)).set_train()
        losses = [step(noise(40, 6, seed=seed), noise(40, 6, seed=9)) for seed in range(2)]
        predicted = net.set_train(False)(noise(3, 6))
        losses.append(step.set_train()(noise(40, 6), noise(40, 6, seed=9)))
        if (stages := stage_count()) > 1:
            is_mine = [layer.pipeline_stage == RANK * stages // RANKS for layer in net.layers]
            assert [0 not in held(layer[0].weight) for layer in net.layers] == is_mine
        return (*losses, predicted, *weights(net))

    expected = compare(run)
    if RANKS == 4:  # Even the moving statistics are then sharded.
        set_mode(full_batch=True, pipeline_stages=2, strategy="zero3")
        close(run(), expected, 1e-4)


class Clipping(nn.TrainOneStepCell):
    def construct(self, *inputs):
        loss, gradients = autopar.value_and_grad(self.network, None, self.weights)(*inputs)
        self.optimizer(ops.clip_by_global_norm(gradients, 0.1))
        return loss


def masked_loss(logits, labels):
    return ops.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1), ignore_index=-1)


def check_accumulation_is_the_whole_batch_with_tied_weights_a_mask_and_clipping():
    ids, labels = np.random.default_rng(0).integers(0, 11, (2, 8, 4), np.int32)
    labels[2:4] = labels[0, 1:] = -1

    def run():
        net = GPT(vocabulary=11, context=4, layers=2, width=8, heads=2, dropout=0.1, tie_embeddings=True)
        step = Clipping(
            nn.WithLossCell(net, masked_loss), nn.Momentum(net.trainable_params(), 1.0, 0.9)
        ).set_train()
        losses = [step(ids, labels) for _ in range(3)]
        if stage_count() > 1:
            assert stages_of(net.tokens.embedding_table) == stage_count()
        return (*losses, net.set_train(False)(ids[:1]), net.tokens.embedding_table.asnumpy())

    compare(run, grad_accumulation_step=4, pipeline_scheduler="zero_bubble", pipeline_chunks=2)


class Pinned(nn.Cell):
    def __init__(self, index, slices):
        super().__init__()
        self.weight = Parameter(noise(513, 513, seed=index) / 23)
        self.matmul = ops.MatMul().shard(slices)
        self.pipeline_stage = index * stage_count() // 4

    def construct(self, x):
        return ops.tanh(self.matmul(x, self.weight))


def check_large_messages_between_unlike_layouts_and_rows_of_each_rank():
    x, y = noise(2 * 3 * 101, 513), noise(2 * 3 * 101, 513, seed=1)

    def run():
        width = RANKS // stage_count() if stage_count() > 1 else 1
        pins = [((width, 1), (1, 1)), ((1, width), (width, 1))]
        net = nn.SequentialCell([Pinned(index, pins[index // 2]) for index in range(4)])
        step = nn.TrainOneStepCell(
            nn.PipelineCell(nn.WithLossCell(net, nn.MSELoss()), 6), nn.SGD(net.trainable_params(), 0.5)
        )
        own = [np.array_split(each, RANKS)[RANK] if stage_count() > 1 else each for each in (x, y)]
        return (step(*own), step(*own), net[0].weight.asnumpy())

    compare(run, full_batch=False, pipeline_scheduler="1f1b")


if __name__ == "__main__":
    run_checks(globals())
