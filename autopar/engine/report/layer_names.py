"""Names that differ only in a layer's number, written once: `blocks.[0-31].mlp.up.weight`."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

_NUMBER = re.compile(r"(?<![^./ ])(?:0|[1-9][0-9]{0,8})(?![^./ ])")
_FEWEST_LAYERS = 3


class Pattern(NamedTuple):
    """What stands before and after the layer's number. A name that is no layer's is all `before`."""

    before: str
    after: str = ""

    def of(self, layers: Iterable[int | None]) -> str:
        numbers = sorted({layer for layer in layers if layer is not None})
        return self.before + (f"[{runs(numbers)}]" if len(numbers) > 1 else runs(numbers)) + self.after


def patterns(names: Iterable[str]) -> dict[str, tuple[Pattern, int | None]]:
    """Each name's pattern and layer. Of several numbers in a name, the layer is the one that varies most."""
    readings = {
        name: [
            (Pattern(name[: found.start()], name[found.end() :]), int(found[0]))
            for found in _NUMBER.finditer(name)
        ]
        for name in names
    }
    layers = Counter(pattern for options in readings.values() for pattern, _ in options)
    return {
        name: max(
            (option for option in options if layers[option[0]] >= _FEWEST_LAYERS),
            key=lambda option: layers[option[0]],
            default=(Pattern(name), None),
        )
        for name, options in readings.items()
    }


def runs(numbers: list[int]) -> str:
    """Rising numbers, as `0-3,7`."""
    groups = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    found = [[number for _, number in group] for _, group in groups]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in found)
