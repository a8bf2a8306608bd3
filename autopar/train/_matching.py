"""Deciding which of a checkpoint's keys belongs to which Parameter."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence

from ..nn import Cell

_OPTIMIZER_STATE = {
    *(
        "accum",
        "accum_update",
        "adam_m",
        "adam_v",
        "exp_avg",
        "exp_avg_sq",
        "exp_avg_sq_col",
        "exp_avg_sq_row",
    ),
    *("lamb_m", "lamb_v", "linear", "mean_grad", "mean_square", "moment", "moment1", "moment2", "moments"),
    *("prev", "stat", "step_size", "vhat", "accu_grads", "master_weight"),
}
"""What optimizers, here and in MindSpore, put before a weight's name to name their state for it."""


def _splits(key: str, separators: str = ".") -> Iterator[tuple[str, str]]:
    """Each way to read a key as a prefix and a name, from the longest name on."""
    yield "", key
    yield from ((key[: at + 1], key[at + 1 :]) for at, c in enumerate(key) if c in separators)


def current_names(cells: Sequence[Cell], names: Collection[str], keys: Collection[str]) -> dict[str, str]:
    """For each key, itself, or what it is here if it has a name that an earlier release gave."""
    owners = defaultdict(set)
    for cell in cells:
        for alias, name in getattr(cell, "_aliases", {}).items():
            if name in names:
                owners[alias].add(name)

    def current(key: str) -> str:
        for prefix, rest in _splits(key, "._"):  # AdaFactor joins its prefixes with "_"
            if rest in names:
                break
            if len(owners.get(rest, ())) == 1 and (new := prefix + min(owners[rest])) not in keys:
                return new
        return key

    renamed = {key: current(key) for key in keys}
    counts = Counter(renamed.values())
    return {key: new if counts[new] == 1 else key for key, new in renamed.items()}


def prefixes_for(lacking: Collection[str], names: Collection[str], keys: Collection[str]) -> list[str]:
    """The prefixes under which the lacking names may be stored, best first. More than one is an ambiguity."""
    found = defaultdict(list)
    copies = set()
    for key in keys:
        for prefix, rest in () if key in names else _splits(key):
            if rest in lacking:
                found[prefix].append(key)
            elif rest in names and rest in keys:  # so this prefix marks copies, such as moving averages
                copies.add(prefix)
    ranked = sorted(
        (prefix for prefix in found if prefix.partition(".")[0] not in _OPTIMIZER_STATE),
        key=lambda prefix: (-len(found[prefix]), len(prefix), prefix),
    )
    taken = set(found[ranked[0]]) if ranked else set()
    rivals = [prefix for prefix in ranked[1:] if not taken.issuperset(found[prefix])]
    return ranked[:1] + rivals if rivals or copies.isdisjoint(ranked[:1]) else []
