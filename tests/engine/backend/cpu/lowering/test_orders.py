"""Channels that a convolution puts last stay last."""

import math

import numpy as np

from autopar.engine.backend.cpu.lowering import lower
from autopar.engine.backend.cpu.lowering.orders import image_orders
from autopar.engine.ir.builder import trace
from autopar.engine.ir.primitives.elementwise import maximum
from autopar.engine.ir.primitives.reduction import reduce
from autopar.engine.ir.primitives.shape import concat, reshape, transpose
from autopar.engine.ir.primitives.windows import Convolution, Window
from autopar.engine.ir.types import TensorType

CONVOLUTION = Convolution((Window(10, 3),) * 2, padding=((1, 1),) * 2)
SHAPES = (2, 8, 8, 1, 16), (1, 32, 16, 3, 3), (1, 16, 64, 3, 3)


def joined_branches(pixels, first, second):
    features = reshape(CONVOLUTION(transpose(pixels, (0, 3, 4, 1, 2)), first), (2, 32, 8, 8))
    both = reshape(concat([maximum(features, 0), -features], 1), (2, 1, 64, 8, 8))
    return [reduce("sum", CONVOLUTION(both, second), [0, 3, 4])]


GRAPH = trace(joined_branches, [TensorType(shape, np.dtype(np.float32)) for shape in SHAPES])


def test_nothing_is_copied_to_pad_join_or_transpose():
    large = [call.kernel for call in lower(GRAPH).calls if math.prod(call.kernel.loops) > 16]
    assert [bool(kernel.matmul) for kernel in large] == [True, True]


def test_the_forecast_follows_reshapes_and_joins():
    orders = {value.shape: order for value, order in image_orders(GRAPH).items()}
    assert orders[2, 64, 8, 8] == [0, 2, 3, 1]
    assert orders[2, 1, 64, 8, 8] == [0, 3, 4, 1, 2]
    assert orders.keys().isdisjoint(SHAPES)
