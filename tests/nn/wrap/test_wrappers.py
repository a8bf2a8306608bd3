import numpy as np
import pytest

import autopar
from autopar import Parameter, ParameterTuple, Tensor, nn, ops
from autopar.nn.wrap.cell_wrapper import _VirtualDatasetCell


class Scale(nn.Cell):
    def __init__(self):
        super().__init__()
        self.w = Parameter(Tensor([1.0, 2.0]))
        self.calls = Parameter(Tensor(0), requires_grad=False)

    def construct(self, x):
        ops.assign_add(self.calls, 1)
        return self.w * x


def distance(y, label):
    return ops.square(y - label).sum()


X, LABEL = Tensor([3.0, 4.0]), Tensor([1.0, 1.0])


def test_evaluation_and_gradient_wrappers(mode):
    assert [x.tolist() for x in nn.WithEvalCell(Scale(), distance)(X, LABEL)] == [53, [3, 8], [1, 1]]
    assert nn.WithGradCell(Scale(), distance)(X, LABEL)[0].tolist() == [12, 56]
    assert nn.WithGradCell(Scale(), sens=Tensor([1.0, 10.0]))(X)[0].tolist() == [3, 40]
    assert _VirtualDatasetCell(Scale())(X).tolist() == [3, 8]


def test_forward_value_and_grad_runs_the_network_once(mode):
    net = Scale()
    both = nn.ForwardValueAndGrad(net, ParameterTuple([net.w]), True, True, True)
    value, ((by_x,), (by_w,)) = both(X, Tensor([1.0, 10.0]))
    assert [x.tolist() for x in (value, by_x, by_w, net.calls)] == [[3, 8], [1, 20], [3, 40], 1]
    with pytest.raises(TypeError, match="ParameterTuple"):
        nn.ForwardValueAndGrad(net, get_by_list=True)


def test_parameter_update_changes_the_rate_and_sens_scales_the_step(mode):
    net = Scale()
    optimizer = nn.SGD(net.trainable_params(), 0.0)
    step = nn.TrainOneStepCell(net, optimizer, sens=4.0)
    step(X)
    nn.ParameterUpdate(optimizer.learning_rate)(Tensor(0.25))
    step(X)
    assert net.w.tolist() == [-2, -2]


def test_a_subclass_of_the_step(mode):
    class Halved(nn.TrainOneStepCell):
        def construct(self, x):
            gradients = self.grad(self.network, self.weights)(x, ops.ones_like(x) * self.sens)
            return self.optimizer(self.grad_reducer(tuple(g / 2 for g in gradients)))

    net = Scale()
    Halved(net, nn.SGD(net.trainable_params(), 1.0))(X)
    assert net.w.tolist() == [-0.5, 0]


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_an_overflow_skips_the_update_and_lowers_the_scale(bad, mode):
    net, plain = Scale(), Scale()
    optimizer = nn.Adam(net.trainable_params(), [0.1, 0.2, 0.3, 0.4])
    step = nn.TrainOneStepWithLossScaleCell(net, optimizer, nn.DynamicLossScaleUpdateCell(1024, 2, 2))
    plain_step = nn.TrainOneStepCell(plain, nn.Adam(plain.trainable_params(), [0.1, 0.2, 0.3, 0.4]))
    manager = autopar.DynamicLossScaleManager(1024, 2, 2)
    for overflows, scale in [(False, 1024), (True, 512), (False, 512), (False, 1024), (False, 1024)]:
        _, overflow, new_scale = step(Tensor([1.0, bad]) if overflows else X)
        manager.update_loss_scale(overflows)
        assert (overflow.item(), new_scale.item(), manager.get_loss_scale()) == (overflows, scale, scale)
        if not overflows:
            plain_step(X)
        for mine, theirs in zip(
            optimizer.get_parameters(), plain_step.optimizer.get_parameters(), strict=True
        ):
            np.testing.assert_allclose(mine.asnumpy(), theirs.asnumpy(), rtol=1e-6)


def test_a_fixed_scale_can_be_set():
    net = Scale()
    step = nn.TrainOneStepWithLossScaleCell(net, nn.SGD(net.trainable_params(), 1.0), Tensor([3e38]))
    assert step(X)[1].item() is True
    step.set_sense_scale(Tensor([8.0]))
    assert [x.tolist() for x in (*step(X), net.w)] == [[3, 8], False, [8], [-2, -2]]
