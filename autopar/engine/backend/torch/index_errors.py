"""Index errors without waiting for the device.

A step keeps a fault on the device: the number of the first check that failed, and its index. Once there is one,
no state is updated. The host raises the error when the fault reaches it, and before it reads any result.
"""

import collections
from typing import NamedTuple

import numpy as np
import torch
from torch.fx import Proxy

from ...distributed import shutdown
from ...ir.primitives.indexing import CheckIndices
from ...ir.types import INT64, TensorType
from .dtypes import aten


class IndexChecks(dict[CheckIndices, int]):
    """The checks of one program, numbered from 1, and the ops on its fault."""

    FAULT = TensorType((2,), INT64)

    def checked(self, fault: Proxy, check: CheckIndices, indices: Proxy) -> Proxy:
        """The fault after one more check."""
        least, most = aten.amin(indices), aten.amax(indices)
        is_low = least < check.allowed.start
        fails = aten.logical_and(aten.logical_or(is_low, most >= check.allowed.stop), fault[0] == 0)
        found = aten.stack([aten.full_like(least, self[check]), aten.where(is_low, least, most)])
        return aten.where(fails, found, fault)

    def unless(self, fault: Proxy, new: Proxy, old: Proxy) -> Proxy:
        return aten.where(fault[0] == 0, new, old)

    def raise_any(self, fault: torch.Tensor) -> None:
        number, index = fault.tolist()
        if number:
            list(self)[number - 1].evaluate(np.array(index))


class _Arriving(NamedTuple):
    checks: IndexChecks
    fault: torch.Tensor
    copied: torch.cuda.Event
    ends_job: bool


class PendingFaults:
    """The faults that are on their way from a GPU, oldest first."""

    def __init__(self) -> None:
        self._arriving: collections.deque[_Arriving] = collections.deque()

    def add(self, checks: IndexChecks, fault: torch.Tensor, ends_job: bool) -> None:
        """`ends_job` if other ranks have taken the step with this one, and can't be told to take it back."""
        if not fault.is_cuda:
            return checks.raise_any(fault)
        copy, copied = fault.to("cpu", non_blocking=True), torch.cuda.Event()
        copied.record()
        self._arriving.append(_Arriving(checks, copy, copied, ends_job))

    def raise_any(self) -> None:
        """Raise the first error among the faults that have arrived."""
        while self._arriving and self._arriving[0].copied.query():
            checks, fault, _, ends_job = self._arriving.popleft()
            try:
                checks.raise_any(fault)
            except IndexError as error:
                self._arriving.clear()  # the step's later segments repeat it
                if ends_job:
                    shutdown.fail(error)
                raise
