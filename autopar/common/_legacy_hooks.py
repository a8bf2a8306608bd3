"""How old scripts compile a network without running it, and ask what the plan is."""

from collections.abc import Callable, Sequence
from typing import Any

from ..engine.runtime.compiled_step import CompiledStep
from ..engine.sharding.sharding import Sharding


class _CellGraphExecutor:
    def __init__(self, compile_only: Callable[[Any, Sequence[Any]], tuple[CompiledStep, bool]]) -> None:
        self._compile_only = compile_only

    def compile(
        self,
        obj: Callable[..., Any],
        *args: Any,
        phase: str = "predict",
        do_convert: bool = True,
        auto_parallel_mode: bool = False,
    ) -> tuple[str, bool]:
        """Compile without running, loading MPI or reading data. Gives a key, and whether the program is new."""
        step, is_new = self._compile_only(obj, args)
        return f"{phase}.{id(step)}", is_new


def parameter_layouts(step: CompiledStep | None) -> dict[str, tuple[Any, ...]]:
    """By name: the mesh, the axis that cuts each dimension, the shape of this rank's block, and three fixed items."""
    return {
        value.name: (
            list(placement.sharding.mesh.shape),
            _tensor_map(placement.sharding),
            list(map(len, placement.mine)),
            0,
            True,
            "",
        )
        for value, placement in (zip(step.graph.state, step.state, strict=True) if step else ())
        if value.name
    }


def _tensor_map(sharding: Sharding) -> list[int | list[int]]:
    """Axes count from the mesh's last, and -1 is none. A dimension that several cut has a list."""
    numbers = ([len(sharding.mesh.shape) - 1 - axis for axis in cut.axes] or [-1] for cut in sharding.dims)
    return [axes[0] if len(axes) == 1 else axes for axes in numbers]
