"""Layers that run along time. A sequence is unrolled, so the graph grows with its length."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from ... import ops
from ...common.dtype import Type, float32
from ...common.initializer import Uniform
from ...common.parameter import Parameter, ParameterTuple
from ...common.tensor import Tensor
from ...engine.ir.types import ShapeError
from ...ops._base import axis_of, call_as
from ...ops._settings import at_least, choice, fraction, typed
from ...ops.function._operands import like, require_ndim
from ..cell import Cell
from ._weights import weight_of

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell", "TimeDistributed"]

State = tuple[Tensor, ...]
"""The hidden state, and for an LSTM its memory as well."""


def _gates(projected: Tensor, count: int) -> list[Tensor]:
    # Reshaped rather than split, so that each gate is a view of the same layout.
    stacked = projected.reshape(len(projected), count, -1)
    return [stacked[:, gate] for gate in range(count)]


def _plain_step(
    activation: Callable[[Tensor], Tensor], by_input: Tensor, by_hidden: Tensor, state: State
) -> State:
    return (activation(by_input + by_hidden),)


def _lstm_step(by_input: Tensor, by_hidden: Tensor, state: State) -> State:
    write, keep, candidate, show = _gates(by_input + by_hidden, 4)
    memory = ops.sigmoid(keep) * state[1] + ops.sigmoid(write) * ops.tanh(candidate)
    return ops.sigmoid(show) * ops.tanh(memory), memory


def _gru_step(by_input: Tensor, by_hidden: Tensor, state: State) -> State:
    new, old = _gates(by_input, 3), _gates(by_hidden, 3)
    reset, keep = ops.sigmoid(new[0] + old[0]), ops.sigmoid(new[1] + old[1])
    candidate = ops.tanh(new[2] + reset * old[2])
    return (candidate + keep * (state[0] - candidate),)


def _project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return ops.dense(x, like(weight, x), None if bias is None else like(bias, x))


class _Recurrent(Cell):
    _gate_count: ClassVar[int] = 1
    _state_count: ClassVar[int] = 1
    _step: Callable[[Tensor, Tensor, State], State]

    def __init__(self, input_size: int, hidden_size: int, has_bias: bool, dtype: Type) -> None:
        super().__init__()
        self.input_size, self.hidden_size = (
            at_least("input_size", input_size),
            at_least("hidden_size", hidden_size),
        )
        self.has_bias, self._dtype = typed("has_bias", has_bias, bool), dtype

    def _weight(self, name: str, *columns: int) -> Parameter:
        shape = (self._gate_count * self.hidden_size, *columns)
        return weight_of(Uniform(self.hidden_size**-0.5), shape, self._dtype, name)

    def _initial(self, x: Tensor, hx: Any, shape: tuple[int, ...]) -> State:
        if hx is None:
            return (ops.zeros(shape, x.dtype),) * self._state_count
        state = tuple(hx) if isinstance(hx, tuple | list) else (hx,)
        if len(state) != self._state_count:
            raise TypeError(f"'hx' should be {self._state_count} tensor(s), but got {len(state)}")
        if any(item.shape != shape for item in state):
            raise ShapeError(f"'hx' should have shape {shape}, but has {[item.shape for item in state]}")
        return state

    def _use(self, nonlinearity: str) -> None:
        activations = {"tanh": ops.tanh, "relu": ops.relu}
        self.nonlinearity = choice("nonlinearity", nonlinearity, activations)
        self._step = functools.partial(_plain_step, activations[self.nonlinearity])


class _OneStep(_Recurrent):
    """From an input `[batch, input_size]` and a state `[batch, hidden_size]` to the next state."""

    def __init__(
        self, input_size: int, hidden_size: int, has_bias: bool = True, dtype: Type = float32
    ) -> None:
        super().__init__(input_size, hidden_size, has_bias, dtype)
        self.weight_ih, self.weight_hh = (
            self._weight("weight_ih", input_size),
            self._weight("weight_hh", hidden_size),
        )
        self.bias_ih, self.bias_hh = (
            self._weight(name) if has_bias else None for name in ("bias_ih", "bias_hh")
        )

    def construct(self, x: Tensor, hx: Any = None) -> Any:
        call_as(type(self).__name__, require_ndim, "x", x, 2)
        state = call_as(type(self).__name__, self._initial, x, hx, (len(x), self.hidden_size))
        by_input, by_hidden = (
            _project(x, self.weight_ih, self.bias_ih),
            _project(state[0], self.weight_hh, self.bias_hh),
        )
        state = self._step(by_input, by_hidden, state)
        return state if len(state) > 1 else state[0]


class RNNCell(_OneStep):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        has_bias: bool = True,
        nonlinearity: str = "tanh",
        dtype: Type = float32,
    ) -> None:
        super().__init__(input_size, hidden_size, has_bias, dtype)
        self._use(nonlinearity)


class LSTMCell(_OneStep):
    _gate_count, _state_count, _step = 4, 2, staticmethod(_lstm_step)


class GRUCell(_OneStep):
    _gate_count, _step = 3, staticmethod(_gru_step)


class _Stacked(_Recurrent):
    """Takes `[length, batch, input_size]`, and gives the last layer's outputs and every layer's final state.

    A state is `[layers * directions, batch, hidden_size]`. Past a sample's `seq_length` its state stays as it
    is, and its outputs are zeros.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        has_bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        dtype: Type = float32,
    ) -> None:
        super().__init__(input_size, hidden_size, has_bias, dtype)
        self.num_layers, self.dropout = at_least("num_layers", num_layers), fraction("dropout", dropout)
        self.batch_first = typed("batch_first", batch_first, bool)
        self.bidirectional = typed("bidirectional", bidirectional, bool)
        suffixes = ("", "_reverse")[: 1 + bidirectional]
        widths = {
            f"l{layer}{suffix}": hidden_size * len(suffixes) if layer else input_size
            for layer in range(num_layers)
            for suffix in suffixes
        }
        self.w_ih_list = ParameterTuple(
            self._weight(f"weight_ih_{run}", width) for run, width in widths.items()
        )
        self.w_hh_list = ParameterTuple(self._weight(f"weight_hh_{run}", hidden_size) for run in widths)
        self.b_ih_list = ParameterTuple(self._weight(f"bias_ih_{run}") for run in widths if has_bias)
        self.b_hh_list = ParameterTuple(self._weight(f"bias_hh_{run}") for run in widths if has_bias)

    def _run(
        self, run: int, x: Tensor, state: State, lengths: Tensor | None, backwards: bool
    ) -> tuple[Tensor, State]:
        input_bias, hidden_bias = (
            (self.b_ih_list[run], self.b_hh_list[run]) if self.has_bias else (None, None)
        )
        by_input, outputs = _project(x, self.w_ih_list[run], input_bias), {}
        for time in range(len(x))[:: -1 if backwards else 1]:
            after = self._step(by_input[time], _project(state[0], self.w_hh_list[run], hidden_bias), state)
            if lengths is None:
                outputs[time], state = after[0], after
            else:
                running = ops.expand_dims(lengths > time, 1)
                outputs[time] = ops.where(running, after[0], 0)
                state = tuple(ops.where(running, *pair) for pair in zip(after, state, strict=True))
        return ops.stack([outputs[time] for time in range(len(x))]), state

    def construct(self, x: Tensor, hx: Any = None, seq_length: Tensor | None = None) -> tuple[Tensor, Any]:
        call_as(type(self).__name__, require_ndim, "x", x, 3)
        x, directions = ops.swapaxes(x, 0, 1) if self.batch_first else x, 1 + self.bidirectional
        shape = (self.num_layers * directions, x.shape[1], self.hidden_size)
        initial, finals = call_as(type(self).__name__, self._initial, x, hx, shape), list[State]()
        for layer in range(self.num_layers):
            x, outputs = ops.dropout(x, self.dropout, self.training and layer > 0), []
            for run in range(layer * directions, (layer + 1) * directions):
                start = tuple(item[run] for item in initial)
                output, final = self._run(run, x, start, seq_length, backwards=run % directions == 1)
                outputs.append(output)
                finals.append(final)
            x = ops.cat(outputs, 2)
        state = tuple(ops.stack(items) for items in zip(*finals, strict=True))
        return ops.swapaxes(x, 0, 1) if self.batch_first else x, state if len(state) > 1 else state[0]


class RNN(_Stacked):
    def __init__(self, *args: Any, nonlinearity: str = "tanh", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._use(nonlinearity)


class LSTM(_Stacked):
    """Its state is a pair, `(h, c)`. The gates are stored in the order input, forget, cell, output."""

    _gate_count, _state_count, _step = 4, 2, staticmethod(_lstm_step)


class GRU(_Stacked):
    """The gates are stored in the order reset, update, new."""

    _gate_count, _step = 3, staticmethod(_gru_step)


class TimeDistributed(Cell):
    """Applies `layer` to each step along `time_axis`.

    With `reshape_with_axis` it is applied once, to that axis and time merged; time then comes out next to it.
    """

    def __init__(self, layer: Any, time_axis: int, reshape_with_axis: int | None = None) -> None:
        super().__init__()
        if not isinstance(layer, Cell | ops.Primitive):
            raise TypeError(f"For 'TimeDistributed', 'layer' should be a Cell or an op, but got {layer!r}")
        self.layer, self.time_axis = layer, typed("time_axis", time_axis, int)
        self.reshape_with_axis = reshape_with_axis and typed("reshape_with_axis", reshape_with_axis, int)

    def _axes(self, x: Tensor) -> Sequence[int]:
        if not isinstance(x, Tensor):
            raise TypeError(f"the input should be a Tensor, but got {type(x).__name__}")
        axes = [
            axis_of(axis, x.ndim) for axis in (self.time_axis, self.reshape_with_axis) if axis is not None
        ]
        if x.ndim < 3 or len(set(axes)) < len(axes):
            raise ValueError(
                f"the input needs 3 or more axes, time's and the batch's apart, but got {x.shape}"
            )
        return axes

    def construct(self, inputs: Tensor) -> Tensor:
        time, *merged = call_as("TimeDistributed", self._axes, inputs)
        if not merged:
            return ops.stack([self.layer(step) for step in ops.unstack(inputs, time)], time)
        place = merged[0] + (1 if time > merged[0] else -1)
        x, first = ops.movedim(inputs, time, place), min(place, merged[0])
        y = self.layer(x.reshape(*x.shape[:first], -1, *x.shape[first + 2 :]))
        return y.reshape(*x.shape[: first + 2], *y.shape[first + 1 :])
