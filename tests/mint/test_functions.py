"""`mint`'s functions against PyTorch's. They add no primitive, so the op table covers back ends and ranks."""

import itertools

import numpy as np
import pytest

from autopar import Tensor, context, mint
from tests.ops.table import flattened

torch = pytest.importorskip("torch")
F = mint.nn.functional

_random = np.random.default_rng(0)


def normal(*shape):
    return _random.standard_normal(shape, np.float32)


x, y = _random.uniform(0.1, 0.9, (2, 3, 4)).astype(np.float32)
z, cube, image, volume, v = (
    4 * normal(3, 4),
    normal(2, 3, 4),
    normal(2, 4, 6, 5),
    normal(2, 4, 3, 4, 5),
    np.sort(x[0]),
)
i, j = _random.integers(0, 3, (2, 3, 4))
odd, signs, labels = np.float32([np.nan, np.inf, -np.inf, -1]), np.float32([1, -1, 1]), np.array([3, 1, 0])

# The names that take each list of arguments. A last dict holds keywords.
TOP = [
    ("sqrt rsqrt log log2 log10 log1p asin acos atanh arcsin arccos arctanh", x),
    ("abs neg negative sign square reciprocal floor ceil trunc fix frac round exp exp2 expm1 erf erfc", z),
    ("sin cos tan sinc sinh cosh tanh atan asinh arctan arcsinh sigmoid", z),
    ("acosh arccosh", x + 1),
    ("isnan isinf isfinite isneginf nan_to_num", odd),
    ("nansum median", odd[::3]),
    ("logical_not bitwise_not nonzero where count_nonzero all any sum nansum trace unique", np.int32(i)),
    ("add sub mul div divide floor_divide remainder fmod maximum minimum max min atan2 arctan2", z, y),
    ("logaddexp logaddexp2 xlogy isclose allclose cdist", z, y),
    ("add sub", x, y, {"alpha": 2}),
    ("div", z, y, {"rounding_mode": "trunc"}),
    ("pow float_power", x, 2),
    ("eq ne not_equal lt less le less_equal gt greater ge greater_equal equal", i, j),
    ("logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor", i, j),
    ("clamp clip", z, -1, 2),
    ("lerp addcmul addcdiv", z, x, y),
    ("where", i > 0, x, 2.0),
    ("matmul mm", x, y.T),
    ("bmm", cube, cube.mT),
    ("dot outer meshgrid", v, y[0]),
    ("mv", x, v),
    ("cross", x, y),
    ("addmm", v[:3], x, y.T, {"beta": 2, "alpha": 3}),
    ("addmv", v[:3], x, v),
    ("baddbmm addbmm", v[:3], cube, cube.mT),
    ("einsum", "ij,kj->ki", x, y),
    (
        "sum mean prod amax amin max min argmax argmin var std var_mean std_mean median norm sort argsort diff",
        z,
    ),
    ("sum mean prod amax amin max min argmax argmin median logsumexp", z, 1, True),
    ("var std var_mean std_mean", z, 1, {"correction": 0, "keepdim": True}),
    ("cumsum cumprod cummax cummin count_nonzero all any", np.int32(i), 1),
    ("norm", cube, 3, (0, 2), True),
    ("topk kthvalue", z, 2, 0),
    ("searchsorted", v, x, {"right": True}),
    ("bincount", i[0]),
    ("unique", i, True, True, True),
    ("clone flatten ravel t diag tril triu unbind zeros_like ones_like", z),
    ("diag tril triu unsqueeze full_like roll", v[None] * x, 1),
    ("diag", v, -1),
    ("squeeze item", x[:1, :1]),
    ("softmax", z, 0),
    ("reshape broadcast_to tile", x, (1, 3, 4)),
    ("permute", cube, (2, 0, 1)),
    ("flip", cube, (2, 0)),
    ("transpose swapaxes select split chunk repeat_interleave roll flatten", cube, 1, 2),
    ("narrow", cube, 2, 1, 2),
    ("cat concat stack hstack dstack", [x, y]),
    ("cat stack", [x, y], {"dim": 1}),
    ("gather", x, 1, i),
    ("take", x, i),
    ("index_select", x, 1, labels),
    ("masked_select", x, i > 0),
    ("scatter scatter_add", x, 1, labels[:, None], y),
    ("index_add", x, 1, i[0], y, {"alpha": 2}),
    ("zeros ones", (2, 3)),
    ("full", (2, 3), 7),
    ("arange eye", 3),
    ("arange linspace", -1, 2.5, 2),
    ("conv2d", image, normal(3, 4, 2, 2)),
]
FUNCTIONAL = [
    (
        "relu relu_ relu6 silu sigmoid logsigmoid mish selu elu elu_ hardtanh hardtanh_ leaky_relu gelu glu tanh",
        z,
    ),
    ("hardshrink hardsigmoid hardswish softplus softshrink normalize sigmoid_ flatten", z),
    ("softmax log_softmax", z, 0),
    ("relu relu6 silu elu hardtanh", z, {"inplace": True}),
    ("gelu", z, {"approximate": "tanh"}),
    ("threshold threshold_", z, 0.5, 7),
    ("prelu", z, v),
    ("dropout dropout2d", image, 0.5, False),
    ("linear", z, x, v[:3]),
    ("embedding", i, x, 1),
    ("one_hot", i),
    ("conv1d", image[0, :, 0], normal(3, 4, 3), None, 1, "same"),
    ("conv2d", image, normal(4, 2, 2, 3), v, 2, (1, 0), 1, 2),
    ("conv3d", volume, normal(4, 4, 2, 2, 2), v, 1, 1),
    ("conv_transpose2d", image, normal(4, 4, 2, 3), v, 2, 1, 1),
    ("avg_pool1d adaptive_avg_pool1d adaptive_max_pool1d", cube, 2),
    (
        "avg_pool2d max_pool2d adaptive_avg_pool2d adaptive_max_pool2d pixel_shuffle unfold interpolate upsample",
        image,
        2,
    ),
    ("avg_pool2d", image, 3, 2, 1, True, False),
    ("max_pool2d", image, 3, 2, 1, 1, True, True),
    ("avg_pool3d adaptive_avg_pool3d", volume, 2),
    ("fold", normal(2, 8, 6), (3, 4), 2),
    ("pad", image, (1, 2, 0, 1), "reflect"),
    *(
        ("grid_sample", data, 2 * normal(*data.shape[:1], *data.shape[2:], data.ndim - 2), *settings)
        for data in (image, volume)
        for settings in itertools.product(
            ("bilinear", "nearest"), ("zeros", "border", "reflection"), (False, True)
        )
    ),
    ("layer_norm", z, (4,), v, v),
    ("group_norm", image, 2, v, v),
    ("batch_norm", image, v, v),
    ("batch_norm", image, None, None, v, v, True),
    ("mse_loss l1_loss smooth_l1_loss binary_cross_entropy binary_cross_entropy_with_logits kl_div", x, y),
    ("binary_cross_entropy_with_logits", z, y, {"pos_weight": v, "reduction": "sum"}),
    ("kl_div", z, -y, {"log_target": True, "reduction": "batchmean"}),
    ("cross_entropy nll_loss", z, labels, v, {"ignore_index": 1}),
    ("soft_margin_loss", v[:3], signs),
    ("cosine_embedding_loss", z, y, signs),
]
METHODS = [
    ("add_ sub_ mul_ div_ floor_divide_ remainder_ pow_ copy_", x, v),
    ("neg_ abs_ sign_ floor_ exp_ log_ sqrt_ sigmoid_ tanh_ zero_ tril_ triu_", x),
    ("fill_ clamp_ fill_diagonal_", z, 0.5),
    ("lerp_ addcmul_ addcdiv_", z, x, y),
    ("addmm_", x, x, y.T @ y),
    ("masked_fill_", x, i > 0, 2.0),
    ("masked_scatter_", x, i > 0, y),
    ("index_add_ index_copy_", x, 1, labels, y[:, :3]),
    ("index_fill_", x, 1, labels, 2.0),
    ("index_put_", x, [i[0], j[0]], v, True),
    ("index_put_", x, [i == 0], v[0, ...]),
    ("scatter_ scatter_add_", x, 1, labels[:, None], y),
]
# For each call: the shape, and the mean and standard deviation of the elements.
N = (50, 80)
HALF = mint.full(N, 0.5)
DRAWS = {
    "empty": (lambda: mint.empty(*N), 0, 0),
    "empty_like": (lambda: mint.empty_like(HALF), 0, 0),
    "rand": (lambda: mint.rand(*N), 0.5, 12**-0.5),
    "rand_like": (lambda: mint.rand_like(HALF), 0.5, 12**-0.5),
    "randn": (lambda: mint.randn(N), 0, 1),
    "randn_like": (lambda: mint.randn_like(HALF), 0, 1),
    "randint": (lambda: mint.randint(2, N) + mint.randint(3, 4, size=N), 3.5, 0.5),
    "randint_like": (lambda: mint.randint_like(HALF, 2), 0.5, 0.5),
    "randperm": (lambda: mint.randperm(4000).view(N).diff(prepend=0) > 0, 0.5, 0.5),
    "normal": (lambda: mint.normal(HALF, 0.25), 0.5, 0.25),
    "bernoulli": (lambda: mint.bernoulli(HALF / 5), 0.1, 0.3),
    "multinomial": (lambda: mint.multinomial(Tensor([[9.0, 1.0]] * 50), 80, True), 0.1, 0.3),
}


def converted(item, make):
    if isinstance(item, dict):
        return {key: converted(each, make) for key, each in item.items()}
    if isinstance(item, list):
        return [converted(each, make) for each in item]
    return make(item.copy()) if isinstance(item, np.ndarray) else item


def outcome(function, args, make):
    """The results, and the first argument afterwards."""
    args = converted(args, make)
    named = args.pop() if isinstance(args[-1], dict) else {}
    return [
        np.asarray(each)
        for each in flattened([function(*args, **named), args[0]])
        if not isinstance(each, str)
    ]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("mine", "theirs", "call"),
    [
        pytest.param(mine, theirs, call, id=call[0].split()[0])
        for mine, theirs, calls in [
            (mint, torch, TOP),
            (F, torch.nn.functional, FUNCTIONAL),
            (Tensor, torch.Tensor, METHODS),
        ]
        for call in calls
    ],
)
def test_values(mine, theirs, call):
    context.set_context(mode=context.PYNATIVE_MODE)
    names, *args = call
    for name in names.split():
        oracle = getattr(theirs, name, None) or getattr(torch.Tensor, name)
        pairs = zip(
            outcome(getattr(mine, name), args, Tensor), outcome(oracle, args, torch.tensor), strict=True
        )
        for found, expected in pairs:
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5, err_msg=name, strict=True)


@pytest.mark.parametrize("name", DRAWS)
def test_distributions(name):
    draw, mean, deviation = DRAWS[name]
    found = draw().asnumpy()
    assert found.shape == N
    assert (found.mean(), found.std()) == pytest.approx((mean, deviation), abs=0.05)


def test_every_function_is_tested():
    def names(calls):
        return {name for names, *_ in calls for name in names.split()}

    assert set(mint.__all__) == names(TOP) | set(DRAWS) | {"distributed", "nn", "optim"}
    assert set(F.__all__) == names(FUNCTIONAL)
    drawing = {"bernoulli_", "exponential_", "normal_", "uniform_"}
    assert {name for name in dir(Tensor) if name[0] != "_" and name[-1] == "_"} == names(METHODS) | drawing
