"""This rank's part of what a graph wrote to an argument, of which each rank may have passed its own rows."""

from ..distributed.world import at_user_line, join
from ..ir.graph import Value


def own_part(whole: Value, passed: Value) -> Value:
    """The part of `whole` that stands where this rank's `passed` stood. All ranks must call it."""
    world = join()
    shapes = list(map(tuple, world.all_gather_object("began to write to an argument", passed.shape)))
    if all(shape == whole.shape for shape in shapes):
        return whole
    if passed.shape[1:] != whole.shape[1:] or sum(shape[0] for shape in shapes) != whole.shape[0]:
        world.stop(
            f"{at_user_line()}, the call writes to an argument that dataset_strategy cuts into slices. "
            "Write to a copy, as in `x = x + y`, and return that."
        )
    start = sum(shape[0] for shape in shapes[: world.rank])
    return Value(passed.type, whole.read()[start : start + passed.shape[0]].copy(), rows=passed.rows)
