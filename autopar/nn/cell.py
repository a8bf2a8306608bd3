"""The Cell: a model, or a part of one."""

from __future__ import annotations

import textwrap
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, Self

from .._keys import warn_of_no_effect
from ..common.api import Compilable, JitConfig, _Jitted, compile_only
from ..common.dtype import Type, float16, float32, float_type
from ..common.parameter import UNNAMED, Parameter, ParameterTuple
from ..common.tensor import Tensor
from ..engine.capture.convert import convert
from ..engine.capture.trees import replacing
from ..engine.ir.attribution import current_origin, inside_cell, marked
from ..engine.ir.builder import is_tracing
from ..ops._constraints import CallConstraints, Strategy
from ..ops._settings import at_least
from ..ops.own_gradient import with_own_gradient
from ._hooks import Hooks
from ._state_dict import StateDict

__all__ = ["Cell"]

_RECOMPUTE_SETTINGS = ("mp_comm_recompute", "parallel_optimizer_comm_recompute", "recompute_slice_activation")


class Cell(Compilable, Hooks, StateDict):
    """Subclass it, make Parameters and other Cells its attributes, and define `construct`.

    In graph mode a call from plain Python is compiled, once for each signature of its inputs. A change to
    anything that `construct` reads has the graph built anew.
    """

    training = False
    requires_grad = False
    pipeline_stage = 0
    """With `pipeline_stages`, the stage that runs it. Unless it is set, that of the Cell around it counts."""
    _auto_prefix = True
    _attribute = ""
    _float_type: Type | None = None
    _recompute: tuple[bool | None, bool] = (None, False)
    _declared_inputs: Any = None
    _call_constraints: CallConstraints | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        vars(self).update(_cells=OrderedDict(), _params=OrderedDict(), _flags={}, training=cls.training)
        return self

    def __init__(self, auto_prefix: bool = True, flags: dict[str, bool] | None = None) -> None:
        self._cells: OrderedDict[str, Cell]
        self._params: OrderedDict[str, Parameter]
        self._flags: dict[str, bool]
        self._auto_prefix = auto_prefix
        self.add_flags(**flags or {})

    construct: Callable[..., Any]

    @property
    def cls_name(self) -> str:
        return type(self).__name__

    def _inline(self, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(self, "construct"):
            raise AttributeError(f"the Cell {type(self).__name__} has no method 'construct': define it")
        name = f"{self._attribute}-{type(self).__name__}".lstrip("-")
        with inside_cell(name, vars(self).get("pipeline_stage")), marked(*self._recompute):
            if self._float_type is not None:
                args, kwargs = replacing(self._in_float_type, (args, kwargs), Tensor)
            if self._pre_hooks or self._forward_hooks or self._backward_hooks:
                return self._construct_with_hooks(args, kwargs)
            return self._construct(args, kwargs)

    def _construct(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        construct, constrained = convert(self.construct), self._call_constraints
        result = constrained(construct, *args, **kwargs) if constrained else construct(*args, **kwargs)
        if not hasattr(self, "bprop"):
            return result
        return with_own_gradient(
            args, result, self.bprop if not self.trainable_params() else self._refuse_bprop
        )

    def _refuse_bprop(self, *args: Any) -> None:
        raise RuntimeError(
            f"The Cell with user defined 'bprop' function in scope {type(self).__name__} does not support "
            "Parameter data type. Keep the Parameter in an outer Cell, and pass it in as an input."
        )

    def _in_float_type(self, tensor: Tensor) -> Tensor:
        is_other_float = tensor.dtype in float_type and tensor.dtype is not self._float_type
        return tensor.astype(self._float_type) if is_other_float else tensor

    def _always_compiles(self) -> bool:
        return isinstance(getattr(type(self), "construct", None), _Jitted)

    def _known_parameters(self) -> Iterator[Parameter]:
        return self.get_parameters()

    def compile(self, *inputs: Any) -> None:
        """Compile for inputs like these, and run nothing."""
        compile_only(self, inputs)

    def set_inputs(self, *inputs: Any, **kwargs: Any) -> None:
        """Declare inputs whose shapes vary. `get_inputs` gives them back; each shape that comes is compiled."""
        if inputs and kwargs:
            raise ValueError("For 'set_inputs', give the inputs by position or by name, not both")
        self._declared_inputs = inputs or kwargs

    def get_inputs(self) -> Any:
        return self._declared_inputs

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(member := getattr(type(self), name, None), property) and member.fset:
            member.fset(self, value)
            return
        if name == "pipeline_stage":
            at_least(name, value, 0)
        held = self._params.get(name)
        if (
            held is not None
            and isinstance(value, Tensor | int | float)
            and (is_tracing() or current_origin().cells or not isinstance(value, Parameter))
        ):
            held.set_data(value)
            return
        if not isinstance(value, Parameter):
            self._params.pop(name, None)
        if isinstance(replaced := vars(self).get(name), ParameterTuple):
            for key in [key for key, own in self._params.items() if any(own is p for p in replaced)]:
                if key not in vars(self):  # else it is also an attribute of its own
                    del self._params[key]
        if not isinstance(value, Cell):
            self._cells.pop(name, None)
        if isinstance(value, Parameter):
            self._params[name] = value
            value.name = name if value.name == UNNAMED else value.name
        elif isinstance(value, Cell):
            self._cells[name] = value
            vars(value)["_attribute"] = value._attribute or name
            if self._auto_prefix:
                value.update_parameters_name(f"{name}.")
                value._became_child_of(self)
        elif isinstance(value, ParameterTuple):
            for index, parameter in enumerate(value):
                parameter.name = f"{name}.{index}" if parameter.name == UNNAMED else parameter.name
                is_taken = self._params.get(parameter.name, parameter) is not parameter
                self._params[f"{name}.{index}" if is_taken else parameter.name] = parameter
        vars(self)[name] = value

    def _became_child_of(self, parent: Cell) -> None:
        """A hook for containers, which name the Parameters that they get later."""

    def __delattr__(self, name: str) -> None:
        self._params.pop(name, None)
        self._cells.pop(name, None)
        super().__delattr__(name)

    def insert_child_to_cell(self, child_name: str, child_cell: Cell) -> None:
        setattr(self, child_name, child_cell)

    def insert_param_to_cell(self, param_name: str, param: Parameter) -> None:
        setattr(self, param_name, param)

    def cells(self) -> list[Cell]:
        """Its direct children."""
        return list(self.name_cells().values())

    def name_cells(self) -> OrderedDict[str, Cell]:
        first_names = {cell: name for name, cell in reversed(self._cells.items())}
        return OrderedDict((name, cell) for name, cell in self._cells.items() if first_names[cell] == name)

    def cells_and_names(self) -> Iterator[tuple[str, Cell]]:
        """Itself and every Cell below it, once each, with their dotted paths."""
        seen: set[Cell] = set()
        pending: list[tuple[str, Cell]] = [("", self)]
        while pending:
            path, cell = pending.pop()
            if cell not in seen:
                seen.add(cell)
                yield path, cell
                pending += [
                    (f"{path}.{name}".lstrip("."), child) for name, child in reversed(cell._cells.items())
                ]

    def parameters_and_names(
        self, name_prefix: str = "", expand: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """Its Parameters, once each, with their dotted paths; with `expand`, those of the Cells below too."""
        seen: set[Parameter] = set()
        for path, cell in self.cells_and_names() if expand else [("", self)]:
            for name, parameter in cell._params.items():
                if parameter not in seen:
                    seen.add(parameter)
                    yield ".".join(filter(None, [name_prefix, path, name])), parameter

    def get_parameters(self, expand: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.parameters_and_names(expand=expand))

    def parameters_dict(self, recurse: bool = True) -> OrderedDict[str, Parameter]:
        return OrderedDict((parameter.name, parameter) for parameter in self.get_parameters(recurse))

    def trainable_params(self, recurse: bool = True) -> list[Parameter]:
        return [parameter for parameter in self.get_parameters(recurse) if parameter.requires_grad]

    def untrainable_params(self, recurse: bool = True) -> list[Parameter]:
        return [parameter for parameter in self.get_parameters(recurse) if not parameter.requires_grad]

    def update_parameters_name(self, prefix: str = "", recurse: bool = True) -> None:
        """Name each Parameter by its path from here, after `prefix`."""
        for name, parameter in self.parameters_and_names(expand=recurse):
            parameter.name = prefix + name

    def init_parameters_data(self, auto_parallel_mode: bool = False) -> None:
        """Does nothing: values are drawn when they are needed."""

    def apply(self, fn: Callable[[Cell], Any]) -> Self:
        """Call `fn` with each Cell below it, children first, and then with itself."""
        for cell in self.cells():
            cell.apply(fn)
        fn(self)
        return self

    def _set_everywhere(self, name: str, value: Any) -> Self:
        for _, cell in self.cells_and_names():
            setattr(cell, name, value)
        return self

    def set_train(self, mode: bool = True) -> Self:
        """Set `training`, here and below. It starts False."""
        return self._set_everywhere("training", mode)

    def set_grad(self, requires_grad: bool = True) -> Self:
        """Set `requires_grad`. Gradients don't depend on it, in either mode."""
        vars(self)["requires_grad"] = requires_grad
        return self

    def to_float(self, dst_type: Type) -> Self:
        """Compute in `dst_type`, here and below: float inputs are cast to it, and layers cast their weights."""
        if dst_type not in float_type:
            raise ValueError(f"For 'to_float', 'dst_type' should be one of {float_type}, but got {dst_type}")
        return self._set_everywhere("_float_type", dst_type)

    def add_flags(self, **flags: bool) -> Self:
        """Store flags, each as an attribute too. `fp16` and `fp32` are `to_float`, for this Cell alone."""
        self._flags.update(flags)
        for name, flag in flags.items():
            setattr(self, name, flag)
            if flag and name in ("fp16", "fp32"):
                self._float_type = float16 if name == "fp16" else float32
        return self

    def add_flags_recursive(self, **flags: bool) -> Self:
        for _, cell in self.cells_and_names():
            cell.add_flags(**flags)
        return self

    def get_flags(self) -> dict[str, bool]:
        return self._flags

    def shard(
        self,
        in_strategy: Strategy,
        out_strategy: Strategy | None = None,
        parameter_plan: dict[str, Any] | None = None,
    ) -> Self:
        """Constrain the sharding of its inputs, outputs and named Parameters, by slice counts or `Layout`s."""
        self._call_constraints = CallConstraints(self, in_strategy, out_strategy, parameter_plan)
        return self

    def recompute(self, mode: bool = True, output_recompute: bool = False, **settings: bool) -> Self:
        """Keep its inputs and outputs for the backward pass, and compute what lies between them again there.

        With `output_recompute` the outputs aren't kept either. It holds in compiled graphs.
        """
        for name, flag in {"mode": mode, "output_recompute": output_recompute, **settings}.items():
            if name in settings and name not in _RECOMPUTE_SETTINGS:
                raise ValueError(f"For 'recompute', '{name}' is not one of {', '.join(_RECOMPUTE_SETTINGS)}")
            if not isinstance(flag, bool):
                raise TypeError(f"For 'recompute', '{name}' should be bool, but got {flag!r}")
        for name in settings:
            warn_of_no_effect(f"recompute({name}=...)", ", where the planner decides that")
        self._recompute = mode, output_recompute
        return self

    def set_comm_fusion(self, fusion_type: int, recurse: bool = True) -> Self:
        warn_of_no_effect("set_comm_fusion")
        return self

    def set_jit_config(self, jit_config: JitConfig) -> None:
        warn_of_no_effect("set_jit_config")

    def extend_repr(self) -> str:
        return ""

    def __repr__(self) -> str:
        lines = [
            *self.extend_repr().splitlines(),
            *(f"({name}): {cell!r}" for name, cell in self._cells.items()),
        ]
        inside = "\n".join(lines)
        if self._cells or len(lines) > 1:
            inside = f"\n{textwrap.indent(inside, '  ')}\n"
        return f"{type(self).__name__}({inside})"
