"""Putting saved values into a network."""

from collections import Counter
from collections.abc import Mapping

from .._namespace import _LeftOut
from ..common.tensor import Tensor
from ..nn import Cell

__all__ = ["load_checkpoint", "load_param_into_net", "save_checkpoint"]

save_checkpoint = _LeftOut("autopar.train.save_checkpoint")
load_checkpoint = _LeftOut("autopar.train.load_checkpoint")
export = _LeftOut("autopar.train.export")


def load_param_into_net(
    net: Cell, parameter_dict: Mapping[str, Tensor], strict_load: bool = False
) -> list[str]:
    """Give each Parameter the value under its name, and return the names that `parameter_dict` lacks.

    Without `strict_load` a value is converted to the Parameter's dtype, and its key may have a prefix, such
    as "network.". If any value doesn't fit, nothing is loaded.
    """
    if not isinstance(net, Cell) or not isinstance(parameter_dict, Mapping):
        kinds = f"{type(net).__name__} and {type(parameter_dict).__name__}"
        raise TypeError(f"For 'load_param_into_net', give a Cell and a dict, but got {kinds}")
    parameters = list(net.get_parameters())
    prefix = "" if strict_load else _best_prefix({item.name for item in parameters}, set(parameter_dict))
    found, missing = [], []
    for parameter in parameters:
        key = parameter.name if parameter.name in parameter_dict else prefix + parameter.name
        if key not in parameter_dict:
            missing.append(parameter.name)
            continue
        if not isinstance(value := parameter_dict[key], Tensor):
            raise TypeError(f"'{key}' should be a Parameter or a Tensor, but got {type(value).__name__}")
        if value.shape != parameter.shape or (strict_load and value.dtype is not parameter.dtype):
            raise RuntimeError(
                f"'{key}' is {value.dtype} of shape {value.shape}, but the network's Parameter is "
                f"{parameter.dtype} of shape {parameter.shape}"
            )
        found.append((parameter, value))
    for parameter, value in found:
        parameter.set_data(value)
    return missing


def _best_prefix(names: set[str], keys: set[str]) -> str:
    """The prefix under which most of the names that aren't keys are found, or none if two are as good."""
    splits = ((key[: at + 1], key[at + 1 :]) for key in keys - names for at, c in enumerate(key) if c == ".")
    lacking = names - keys
    best = Counter(prefix for prefix, rest in splits if rest in lacking).most_common(2)
    return best[0][0] if len(best) == 1 or (best and best[0][1] > best[1][1]) else ""
