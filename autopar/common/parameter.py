"""Tensors that a model owns, and that last from one step to the next."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..engine.capture.state import Variable, read, write
from ..engine.ir.builder import current_builder
from ..engine.ir.graph import Value
from ..engine.ir.primitives.shape import broadcast, reshape
from ..engine.ir.types import ShapeError
from ..engine.runtime import dlpack
from .dtype import Type
from .initializer import initializer
from .tensor import Tensor, handed_on

__all__ = ["Parameter", "ParameterTuple"]

UNNAMED = "Parameter"


class Parameter(Tensor):
    """A reference to a tensor: an op reads it when it runs, and a write to it lasts."""

    cache_enable = False
    """Whether a parameter server caches it, which scripts ask before they save."""
    _persistent = True
    _kept_for: Parameter | None = None
    """The Parameter of which it is an optimizer's state."""
    _master: Parameter | None = None
    """If it is 16-bit, the float32 copy that its optimizers share. Its gradient is then float32."""
    _lent: np.ndarray | None = None
    """The array that `asnumpy` gave of its present memory."""

    def __init__(
        self,
        default_input: Any,
        name: str | None = None,
        requires_grad: bool = True,
        layerwise_parallel: bool = False,
        parallel_optimizer: bool = True,
    ) -> None:
        if not isinstance(name, str | None):
            raise ValueError(f"For 'Parameter', 'name' should be a string, but got {name!r}")
        if not isinstance(requires_grad, bool):
            raise TypeError(f"For 'Parameter', 'requires_grad' should be bool, but got {requires_grad!r}")
        Variable.__init__(self, handed_on(Tensor(default_input)))
        self.name = name or UNNAMED
        self.requires_grad = requires_grad
        self.layerwise_parallel = layerwise_parallel
        """In `hybrid_parallel`: each rank has its own, so its gradient isn't summed over ranks."""
        self.parallel_optimizer = parallel_optimizer
        self._awaits_broadcast = not layerwise_parallel

    def _array(self, value: Value) -> np.ndarray:
        array = super()._array(value)
        if not array.flags.writeable or value is not self._value:
            return array
        if self._lent is None:
            self._lent = array.view()
        return self._lent

    def __setattr__(self, name: str, item: Any) -> None:
        if name == "_value" and self._lent is not None:
            # A write through that array would no longer reach the Parameter.
            self._lent.flags.writeable, self._lent = False, None
        super().__setattr__(name, item)

    def _after_write(self) -> None:
        dlpack.keep_exported(self)

    def __deepcopy__(self, memo: Any) -> Tensor:
        lent, self._lent = self._lent, None
        twin: Any = super().__deepcopy__(memo)
        self._lent = lent
        # A copied optimizer's state is kept for the copied weights. A weight that is copied alone has no master.
        twin._master, twin._kept_for = None, copy.deepcopy(self._kept_for, memo)
        if self._kept_for is not None and self._kept_for._master is self:
            twin._kept_for._master = twin
        return twin

    @property
    def data(self) -> Parameter:
        return self

    def value(self) -> Tensor:
        """What it holds now."""
        return super().copy()

    def set_data(self, data: Any, slice_shape: bool = False) -> Parameter:
        """Assign a tensor of its shape, or a number. It keeps its dtype."""
        overwrite(self, Tensor.copy(data) if isinstance(data, Tensor) else data)
        return self

    def set_dtype(self, dtype: Type) -> Parameter:
        """Convert it to another dtype."""
        if current_builder() is not None:
            raise TypeError("For 'set_dtype', call it outside compiled and differentiated functions")
        write(self, handed_on(Tensor(self, dtype)))
        return self

    def assign_value(self, value: Tensor) -> Parameter:
        return self.set_data(value)

    def add_pipeline_stage(self, stage: int) -> None:
        """Only checks `stage`: the graph shows which stages use a Parameter."""
        if isinstance(stage, bool) or not isinstance(stage, int) or stage < 0:
            raise TypeError(f"For 'add_pipeline_stage', 'stage' should be an int from 0, but got {stage!r}")

    def clone(self, init: Any = "same") -> Any:
        """A new Parameter like this one, with its values or those of an initializer.

        In a compiled or differentiated function, a copy of its values is a Tensor, so that gradients flow.
        """
        is_same = isinstance(init, str) and init == "same"
        return self.value() if is_same and current_builder() is not None else self._cloned(init)

    copy = clone

    def _cloned(self, init: Any) -> Parameter:
        is_same = isinstance(init, str) and init == "same"
        data = self.value() if is_same else initializer(init, self.shape, self.dtype)
        return Parameter(
            data, self.name, self.requires_grad, self.layerwise_parallel, self.parallel_optimizer
        )

    def __str__(self) -> str:
        described = f"name={self.name}, shape={self.shape}, dtype={self.dtype}"
        return f"Parameter ({described}, requires_grad={self.requires_grad})"

    __repr__ = __str__


def overwrite(target: Tensor, data: Any) -> Tensor:
    """`set_data`, also for the tensor that stands for a Parameter that a branch chose."""
    source = Tensor(data, target.dtype)
    if source.shape == target.shape:
        write(target, handed_on(source) if current_builder() is None else read(source))
    elif source.size == 1:
        write(target, broadcast(reshape(read(source), ()), target.shape))
    else:
        name = getattr(target, "name", UNNAMED)
        raise ShapeError(f"Parameter '{name}' has shape {target.shape}, and can't take {source.shape}")
    return target


class ParameterTuple(tuple[Parameter, ...]):
    def __new__(cls, iterable: Iterable[Parameter]) -> ParameterTuple:
        parameters = tuple(iterable)
        for item in parameters:
            if not isinstance(item, Parameter):
                raise TypeError(f"a ParameterTuple holds Parameters, but got {type(item).__name__}")
        return super().__new__(cls, parameters)

    def clone(self, prefix: str, init: Any = "same") -> ParameterTuple:
        """A clone of each, named `prefix.name`."""
        clones = ParameterTuple(parameter._cloned(init) for parameter in self)
        for clone in clones:
            clone.name = f"{prefix}.{clone.name}"
        return clones
