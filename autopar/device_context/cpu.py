"""The host's CPU."""

from .._keys import accepted
from ._modules import add_submodule


def is_available() -> bool:
    return True


def device_count() -> int:
    return 1


add_submodule(f"{__name__}.op_tuning", threads_num=accepted("threads_num", ": set OMP_NUM_THREADS"))
