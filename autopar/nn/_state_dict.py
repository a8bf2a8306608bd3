"""A Cell's buffers, and its tensors by path, as PyTorch's modules give and take them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..common.parameter import Parameter, overwrite
from ..common.tensor import Tensor


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class StateDict:
    _cells: Mapping[str, Any]
    _params: Mapping[str, Parameter]
    _buffers: tuple[tuple[str, bool], ...] = ()
    """The attributes that are buffers, and whether each is persistent."""

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Make a tensor that is no Parameter an attribute. If `persistent`, it is in `state_dict`."""
        if not isinstance(name, str) or not isinstance(tensor, Tensor | None):
            raise TypeError(f"a buffer has a string for a name, and is a Tensor: got {name!r} and {tensor!r}")
        buffers = dict(self._buffers)
        if not name or "." in name or (hasattr(self, name) and name not in buffers):
            raise KeyError(f"a buffer's name should have no dot, and be no attribute yet, but got {name!r}")
        self._buffers = tuple((buffers | {name: persistent}).items())
        setattr(self, name, tensor)

    def _own_buffers(self, prefix: str, only_persistent: bool = False) -> Iterator[tuple[str, Tensor]]:
        for name, is_persistent in self._buffers:
            if isinstance(tensor := vars(self).get(name), Tensor) and (is_persistent or not only_persistent):
                yield prefix + name, tensor

    def _prefixed_cells(self, prefix: str) -> Iterator[tuple[str, StateDict]]:
        """Itself and the Cells below, a shared one under each of its paths."""
        yield prefix, self
        for name, cell in self._cells.items():
            yield from cell._prefixed_cells(f"{prefix}{name}.")

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        prefix, seen = prefix and f"{prefix}.", set()
        for path, cell in self._prefixed_cells(prefix) if recurse else [(prefix, self)]:
            for name, tensor in cell._own_buffers(path):
                if not (remove_duplicate and id(tensor) in seen):
                    seen.add(id(tensor))
                    yield name, tensor

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (tensor for _, tensor in self.named_buffers(recurse=recurse))

    def get_buffer(self, target: str) -> Tensor:
        buffers = dict(self.named_buffers(remove_duplicate=False))
        if target not in buffers:
            raise AttributeError(f"{type(self).__name__} has no buffer '{target}', only {list(buffers)}")
        return buffers[target]

    def get_sub_cell(self, target: str) -> Any:
        """The Cell at a dotted path."""
        for path, cell in self._prefixed_cells(""):
            if path[:-1] == target:
                return cell
        raise AttributeError(f"{type(self).__name__} has no Cell at '{target}'")

    def state_dict(
        self, *, destination: dict[str, Tensor] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Tensor]:
        """Its Parameters and persistent buffers by dotted path: themselves, not copies."""
        state = OrderedDict() if destination is None else destination
        for path, cell in self._prefixed_cells(prefix):
            state.update((path + name, parameter) for name, parameter in cell._params.items())
            state.update(cell._own_buffers(path, only_persistent=True))
        return state

    def load_state_dict(self, state_dict: Mapping[str, Tensor], strict: bool = True) -> IncompatibleKeys:
        """Copy values in by dotted path. If one doesn't fit, or with `strict` if the keys differ, none is copied."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"'state_dict' should be a dict, but got {type(state_dict).__name__}")
        own = self.state_dict()
        keys = IncompatibleKeys(
            [key for key in own if key not in state_dict], [key for key in state_dict if key not in own]
        )
        given = {key: state_dict[key] for key in own if key in state_dict}
        faults = [f"{kind}: {names}" for kind, names in keys._asdict().items() if names and strict]
        for key, value in given.items():
            if not isinstance(value, Tensor):
                faults.append(f"'{key}' should be a Tensor, but is a {type(value).__name__}")
            elif value.shape != own[key].shape:
                faults.append(f"'{key}' should have shape {own[key].shape}, but has {value.shape}")
        if faults:
            raise RuntimeError(f"the state doesn't fit {type(self).__name__}: {'; '.join(faults)}")
        # All are read first, since a value may be another of this Cell's own tensors.
        for key, value in {key: Tensor.copy(value) for key, value in given.items()}.items():
            overwrite(own[key], value)
        return keys
