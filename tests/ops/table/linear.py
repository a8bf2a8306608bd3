import numpy as np

from autopar import ops

from . import Case, normal

CASES = [
    Case("MatMul", ops.MatMul(), [normal(6, 4), normal(4, 5)], np.matmul),
    Case("matmul broadcast", ops.matmul, [normal(3, 1, 2, 4), normal(2, 4, 5)], np.matmul),
]
