"""Master weights of 16-bit Parameters, and the state that MindSpore's optimizers have."""

import copy
from pathlib import Path

import numpy as np
import pytest

import autopar
from autopar import Parameter, Tensor, bfloat16, context, float16, float32, nn, ops
from tests.nn.optim.test_optimizers import CASES


class SignDescent(nn.Optimizer):
    def construct(self, gradients):
        for weight, gradient in zip(self.parameters, gradients, strict=True):
            ops.assign_sub(weight, self.get_lr() * ops.sign(gradient))


@pytest.mark.parametrize("name", CASES)
def test_a_master_takes_the_steps_of_a_float32_weight(name):
    context.set_context(mode=context.PYNATIVE_MODE)
    start, *gradients = (Tensor(x, bfloat16) for x in np.random.default_rng(0).normal(size=(4, 3, 5)))
    half, whole = (CASES[name][0]([Parameter(start.astype(dtype), "w")]) for dtype in (bfloat16, float32))
    for gradient in gradients:
        half((gradient,)), whole((gradient.astype(float32),))
    (master,), (weight,) = half.master_weights, half.parameters
    # An L2 penalty is of the rounded weight.
    np.testing.assert_allclose(master.asnumpy(), whole.parameters[0].asnumpy(), atol=5e-4)
    np.testing.assert_array_equal(weight.asnumpy(), master.astype(bfloat16).asnumpy(), strict=True)
    assert list(half.parameters_dict()).count("master_weight.w") == 1 and not whole.master_weights


@pytest.mark.parametrize(
    ("make", "dtype"), [(nn.SGD, bfloat16), (lambda w, rate: SignDescent(rate, w), float16)]
)
def test_small_updates_add_up_and_a_write_from_outside_holds(mode, make, dtype):
    weight = Parameter(ops.ones(2, dtype), "w")
    optimizer = make([weight], 2.0**-13)
    for _ in range(32):
        optimizer((ops.ones(2, dtype),))
    assert weight.dtype is dtype and weight.tolist() == [1 - 2**-8] * 2
    optimizer((ops.ones(2, dtype),))
    weight[1] = 3
    optimizer((ops.ones(2, dtype),))
    assert optimizer.master_weights[0].tolist() == [1 - 34 * 2**-13, 3 - 2**-13]


def test_two_optimizers_of_one_weight_add_up_their_small_updates():
    weight = Parameter(ops.ones(1, bfloat16), "w")
    optimizers = [nn.SGD([weight], rate * 2.0**-11) for rate in (1, 3)]
    for optimizer in optimizers * 8:
        optimizer((ops.ones(1),))
    assert weight.item() == 1 - 2**-6


def test_a_copied_optimizer_has_masters_of_the_copied_weights():
    original = nn.SGD([Parameter(ops.ones(1, bfloat16), "w")], 2.0**-11)
    original((ops.ones(1),))
    twin = copy.deepcopy(original)
    for _ in range(7):
        twin((ops.ones(1),))
    assert (twin.parameters[0].item(), original.master_weights[0].item()) == (1 - 2**-8, 1 - 2**-11)


def test_a_weight_that_became_16_bit_too_late_warns():
    optimizer = nn.SGD([weight := Parameter(ops.ones(2), "w")])
    weight.set_dtype(float16)
    with pytest.warns(UserWarning, match="'w' became 16-bit"):
        optimizer((ops.ones(2),))


def test_a_master_has_the_digits_of_the_file_that_its_weight_came_from(tmp_path):
    exact = np.full((1, 1), 1 + 2**-12, np.float32)
    autopar.save_checkpoint(
        {"weight": exact, "global_step": Tensor([0]), "learning_rate": 0.1}, tmp_path / "net"
    )
    optimizer = nn.SGD(nn.Dense(1, 1, has_bias=False, dtype=bfloat16).trainable_params())
    assert autopar.load_param_into_net(optimizer, autopar.load_checkpoint(tmp_path / "net")) == ([], [])
    optimizer((ops.zeros((1, 1)),))
    assert (optimizer.parameters[0].item(), optimizer.master_weights[0].item()) == (1, exact.item())


def with_weights(make):
    return make([Parameter(ops.ones((2, 3)), "w"), Parameter(ops.ones(3), "b")])


GRADIENTS = Tensor([[1.0, 2, 3], [4, 5, 6]]), Tensor([1.0, 2, 3])
AS_MINDSPORES = {
    "sgd": lambda weights: nn.SGD(weights, 0.1, 0.1, 0.25),
    "plain": nn.SGD,
    "momentum": lambda weights: nn.Momentum(weights, 0.1, 0.1),
    "lars": lambda weights: nn.LARS(nn.Momentum(weights, 0.1, 0.1)),
    "adafactor": nn.AdaFactor,
    "adam": nn.Adam,
}


@pytest.mark.parametrize("name", AS_MINDSPORES)
def test_mindspores_state_loads_whole(name):
    """MindSpore 2.10 saved each after two steps with a momentum of 0.8, and `w` after a third. LARS took none."""
    context.set_context(mode=context.PYNATIVE_MODE)
    saved = autopar.load_checkpoint(
        Path(__file__).parents[2] / "train/fixtures/mindspore-2.10-optimizers.ckpt"
    )
    own = {key.partition("/")[2]: value for key, value in saved.items() if key.startswith(f"{name}/")}
    optimizer = with_weights(AS_MINDSPORES[name])
    assert autopar.load_param_into_net(optimizer, own) == ([], [])
    if name == "lars":
        assert optimizer.opt.momentum.item() == pytest.approx(0.8)
        return
    optimizer(GRADIENTS)
    np.testing.assert_allclose(optimizer.parameters[0].asnumpy(), saved[f"next/{name}"].asnumpy(), atol=1e-5)


@pytest.mark.parametrize("prefix", ["", "network."])
@pytest.mark.parametrize("name", AS_MINDSPORES)
def test_state_that_release_0_1_lacked_follows_from_the_rest(name, prefix):
    context.set_context(mode=context.PYNATIVE_MODE)
    first, second = (with_weights(AS_MINDSPORES[name]) for _ in range(2))
    first(GRADIENTS), first(GRADIENTS)
    added = {"momentum", "beta1_power", "beta2_power", "exp_avg_sq.w", "exp_avg_sq_row.b", "exp_avg_sq_col.b"}
    old = {prefix + key: value for key, value in first.parameters_dict().items() if key not in added}
    assert autopar.load_param_into_net(second, old) == ([], [])
    first(GRADIENTS), second(GRADIENTS)
    np.testing.assert_allclose(second.parameters[0].asnumpy(), first.parameters[0].asnumpy(), atol=1e-6)


def test_momentum_and_stat_are_mindspores():
    optimizer = nn.SGD([weight := Parameter(Tensor(0.0), "w")], 1.0, 0.5)
    assert optimizer.stat[0].item() == 1
    optimizer((Tensor(1.0),))
    ops.assign(optimizer.momentum, 0.25)
    optimizer((Tensor(1.0),))
    assert (weight.item(), optimizer.stat[0].item()) == (-2.25, 0)
    with pytest.raises(AttributeError, match="made without 'momentum'"):
        nn.SGD([weight]).momentum = 0.9
