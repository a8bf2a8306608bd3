"""The ranks' agreement on which inputs of a call are rows of a batch, and which each rank has whole."""

import itertools
from collections.abc import Hashable, Sequence
from enum import StrEnum
from typing import Any

import numpy as np

from ..capture.trees import leaves
from ..distributed.transfers import Regions
from ..distributed.watchdog.hang_detection import by_rank
from ..distributed.world import at_user_line, join
from ..ir.graph import Rows, Value
from ..ir.origin import user_line
from ..ir.provenance import RowCount
from ..options import Options
from ..sharding.sharding import Sharding
from . import fingerprints
from .consistency import all_equal
from .input_sharding import stated_shardings, whole_type
from .placements import Placement
from .shards import split_shard

_UNDECIDED = """{where}, input {same} is the same on all ranks, but input {different} is not, so it isn't clear \
whether a rank passes the whole batch or its own rows. Say which, with set_auto_parallel_context:
  full_batch=True   if every rank passes the whole of every input. Then make input {different} alike on all.
  full_batch=False  (or dataset_strategy) if each passes its own rows. Then keep what is no batch in the Cell."""

_COMBINED = """{where}, input {index} comes from a sharded dataset, but ops outside a compiled function have \
combined, selected or transposed its rows, so they saw only one rank's part of the batch.
Move those ops into the Cell or the compiled function."""

_REPEATED = """{where}, input {index} would have some rows twice:
{ranks}
Give the dataset num_shards=get_group_size() and shard_id=get_rank(), and make the same passes over it on every \
rank."""


class Kind(StrEnum):
    ROWS = "rows"
    WHOLE = "whole"
    UNKNOWN = "unknown"


Decisions = dict[Hashable, Kind]
"""What a function's first call showed its inputs of unknown origin to be, by the kinds of all its inputs."""


latest_rows: list[np.ndarray] = []
"""The columns that a sharded dataset gave last. Through NumPy they lose their marks, and are known by their values."""


def global_inputs(
    activity: str, inputs: Sequence[Value], options: Options, decisions: Decisions
) -> tuple[list[Value], list[Regions | None]]:
    """Each input with its global shape, and its region on each rank (None if it is replicated)."""
    world = join()
    kinds = _kinds(activity, inputs, options, decisions)
    marked = [
        value.as_global() if kind == Kind.WHOLE else Value(value.type, rows=Rows(world.rank, world.size))
        for value, kind in zip(inputs, kinds, strict=True)
    ]
    shards, stated = list(map(split_shard, inputs)), stated_shardings(marked, options)
    are_rows = [kind == Kind.ROWS and not named for kind, named in zip(kinds, stated, strict=True)]
    alike = [
        (str(value.dtype), value.shape[rows:], shard and str(shard.placement.sharding))
        for value, rows, shard in zip(inputs, are_rows, shards, strict=True)
    ]
    reports = world.all_gather_object(activity, (alike, [value.shape for value in inputs]))
    if not all_equal([common for common, _ in reports]):
        _refuse_types(activity, inputs)
    arrivals = [shard.placement.regions if shard else None for shard in shards]
    for index in itertools.compress(range(len(inputs)), are_rows):
        edges = [0, *itertools.accumulate(shapes[index][0] for _, shapes in reports)]
        own = inputs[index].type
        marked[index] = Value(own.resized(0, edges[-1]), rows=marked[index].rows)
        arrivals[index] = tuple((range(*pair), *own.region[1:]) for pair in itertools.pairwise(edges))
    for index, named in enumerate(stated):
        if named:
            marked[index] = Value(
                type := whole_type(inputs[index].type, named.slices), rows=marked[index].rows
            )
            arrivals[index] = Placement(type, Sharding.of(named, type.shape), world.rank).regions
    return marked, arrivals


def refuse_row_counts(arguments: Any) -> None:
    if leaves(arguments, RowCount):
        raise ValueError(
            "{}:{}: ".format(*user_line())
            + "an argument is the number of this rank's rows, but the call sees all ranks' rows. "
            "Take `x.shape[0]` inside it."
        )


def _kinds(activity: str, inputs: Sequence[Value], options: Options, decisions: Decisions) -> list[Kind]:
    """ROWS or WHOLE for each input: by its provenance, or else by the settings, or else by the first call."""
    world = join()
    origins = [(value.ndim, value.is_global, value.rows) for value in inputs]
    reports = world.all_gather_object(activity, origins)
    if not all_equal([[ndim for ndim, _, _ in report] for report in reports]):
        _refuse_types(activity, inputs)
    kinds = [_by_origin(index, column, options) for index, column in enumerate(zip(*reports, strict=True))]
    unknown = [index for index, kind in enumerate(kinds) if kind == Kind.UNKNOWN]
    if options.full_batch is not None or not unknown:
        rest = Kind.WHOLE if options.full_batch else Kind.ROWS
    elif (key := tuple(kinds)) in decisions:
        rest = decisions[key]
    else:
        rest = decisions[key] = _by_content(activity, inputs, unknown)
    return [rest if kind == Kind.UNKNOWN else kind for kind in kinds]


def _by_origin(index: int, origins: Sequence[Any], options: Options) -> Kind:
    """The kind that an input's marks on all ranks give it."""
    marks = [rows and Rows(*rows) for _, _, rows in origins]
    marked = [rows for rows in marks if rows]
    if not origins[0][0] or all(is_global for _, is_global, _ in origins):
        return Kind.WHOLE
    if not marked:
        return Kind.UNKNOWN
    if len(marked) == len(marks) and all_equal([rows.shard for rows in marked]):
        return Kind.WHOLE
    if any(rows.axis != 0 for rows in marked):
        join().stop(_COMBINED.format(where=at_user_line(), index=index))
    # With slice counts, several ranks are meant to pass one shard.
    is_shared = len({rows.shard for rows in marked}) < len(marked) and not options.input_slices
    if is_shared or not all_equal([(rows.shards, rows.order) for rows in marked]):
        ranks = by_rank(
            f"read shard {rows.shard} of {rows.shards} in pass {rows.order + 1}" if rows else "read none"
            for rows in marks
        )
        join().stop(_REPEATED.format(where=at_user_line(), index=index, ranks=ranks))
    return Kind.ROWS


def _by_content(activity: str, inputs: Sequence[Value], unknown: Sequence[int]) -> Kind:
    world = join()
    mine = [
        (fingerprints.of_value(inputs[index]), _is_latest_column(inputs[index]) and world.rank)
        for index in unknown
    ]
    reports = world.all_gather_object(activity, mine)
    columns = dict(zip(unknown, zip(*reports, strict=True), strict=True))
    different = [index for index in unknown if not all_equal(columns[index])]
    same = [index for index in unknown if index not in different and inputs[index].type.size]
    if same and different:
        world.stop(_UNDECIDED.format(where=at_user_line(), same=same[0], different=different[0]))
    return Kind.ROWS if different else Kind.WHOLE


def _is_latest_column(value: Value) -> bool:
    return isinstance(value.data, np.ndarray) and any(
        column.shape == value.shape and np.array_equal(column.astype(value.dtype), value.data)
        for column in latest_rows
        if column.dtype.kind not in "OSU"
    )


def _refuse_types(activity: str, inputs: Sequence[Value]) -> None:
    world = join()
    passed = f"passed ({', '.join(str(value.type) for value in inputs)}) {at_user_line()}"
    world.stop(
        f"the ranks' inputs don't fit together:\n{by_rank(world.all_gather_object(activity, passed))}\n"
        "They must have the same shapes and dtypes, and a result of a compiled call must be one on every "
        "rank. With full_batch=False, the numbers of rows may differ."
    )
