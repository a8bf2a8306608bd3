"""A network that learns the solution of a differential equation from the equation alone.

    autopar run -n 2 examples/physics_informed.py

The equation is a damped oscillator's: u'' + 2 d u' + w² u = 0, with u(0) = 1 and u'(0) = 0. The loss holds the
network's second derivative by its input, so a step of training takes a gradient of the third order.
"""

import numpy as np

import autopar
from autopar import Tensor, nn, ops
from autopar.communication import get_rank, init

DAMPING, FREQUENCY = 1.0, 6.0
STEPS = 2000


class Solution(nn.Cell):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.layers = nn.SequentialCell(
            nn.Dense(1, width, "xavier_uniform", activation="tanh"),
            nn.Dense(width, width, "xavier_uniform", activation="tanh"),
            nn.Dense(width, 1, "xavier_uniform"),
        )

    def construct(self, t: Tensor) -> Tensor:
        # This form meets the initial conditions, whatever the weights.
        return 1 + ops.square(ops.tanh(3 * t)) * self.layers(4 * t - 2)


class Residual(nn.Cell):
    """How far a solution is from satisfying the equation at the times `t`."""

    def __init__(self, u: Solution) -> None:
        super().__init__()
        self.u = u

    def construct(self, t: Tensor) -> Tensor:
        # Each row of u depends on its own time alone, so the gradient of the sum is each row's derivative.
        velocity = autopar.grad(self.u)
        acceleration = autopar.grad(velocity)
        residual = acceleration(t) + 2 * DAMPING * velocity(t) + FREQUENCY**2 * self.u(t)
        return ops.square(residual / FREQUENCY**2).mean()


def closed_form(t: np.ndarray) -> np.ndarray:
    w = np.sqrt(FREQUENCY**2 - DAMPING**2)
    return np.exp(-DAMPING * t) * (np.cos(w * t) + DAMPING / w * np.sin(w * t))


def main() -> None:
    init()
    autopar.set_auto_parallel_context(parallel_mode="auto_parallel", full_batch=True)
    u = Solution()
    optimizer = nn.Adam(u.trainable_params(), nn.CosineDecayLR(0.0, 1e-2, STEPS), beta2=0.99)
    step = nn.TrainOneStepCell(Residual(u), optimizer)
    times = Tensor(np.linspace(0, 1, 64, dtype=np.float32)[:, None])
    for _ in range(STEPS):
        step(times)

    between = np.linspace(0, 1, 201, dtype=np.float32)[:, None]
    error = np.abs(u(Tensor(between)).asnumpy() - closed_form(between)).max()
    if get_rank() == 0:
        print(f"largest error against the closed form: {error:.5f}")


if __name__ == "__main__":
    main()
