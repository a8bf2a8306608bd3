"""Parameters that go by the names of a file's tensors, and not by their paths in our Cells."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from .. import nn
from ..common.parameter import Parameter, ParameterTuple

Named = tuple[str, np.ndarray]


def expert_names(name: str, shape: tuple[int, ...]) -> list[str]:
    """The files' tensors that a Parameter stacks, if it is a mixture's: `experts.7.NAME` is `experts.NAME[7]`."""
    count = shape[0] if ".experts." in name else 0
    return [name.replace(".experts.", f".experts.{index}.") for index in range(count)]


def unstacked(weights: Iterable[Named]) -> Iterator[Named]:
    """The weights with a tensor for each expert, as files have them."""
    for name, array in weights:
        names = expert_names(name, array.shape)
        yield from zip(names, array, strict=True) if names else [(name, array)]


def give_names(model: nn.Cell, names: Mapping[Parameter, str]) -> None:
    """Rename Parameters. The names hold anywhere in the model, and take a prefix like any other if it is nested."""
    model._named = ParameterTuple([])
    paths = {parameter: path for path, parameter in model.parameters_and_names()}
    for parameter, name in names.items():
        parameter.name = name
    # A Cell knows the members of a ParameterTuple by their own names, and lists them before its children's.
    model._named = ParameterTuple(parameter for parameter, name in names.items() if name != paths[parameter])


class Renamable(nn.Cell):
    """A model that forgets the names of a layer that is replaced, as an output layer often is."""

    def __setattr__(self, name: str, value: Any) -> None:
        is_named_layer = isinstance(vars(self).get(name), nn.Cell) and vars(self).get("_named")
        names = (
            {parameter: known for known, parameter in self.parameters_and_names()} if is_named_layer else {}
        )
        super().__setattr__(name, value)
        if names:
            self._named = ParameterTuple([])
            give_names(self, {held: names[held] for held in self.get_parameters() if held in names})
