"""Index errors without waiting for the device.

An executable keeps a fault on the device: the number of the first check that failed, and its index. Once there is one,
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
        index = aten.repeat(aten.where(is_low, least, most), [2])
        found = aten.select_scatter(index, aten.full_like(least, self[check]), 0, 0)  # a stack wouldn't fuse
        return aten.where(fails, found, fault)

    def unless(self, fault: Proxy, new: Proxy, old: Proxy) -> Proxy:
        return aten.where(fault[0] == 0, new, old)

    def raise_any(self, fault: torch.Tensor, on_device: torch.Tensor) -> None:
        """Raise the error in this copy of the fault, if any, and clear the fault for the steps to come."""
        number, index = fault.tolist()
        if number:
            on_device.zero_()
            list(self)[number - 1].evaluate(np.array(index))


class _Arriving(NamedTuple):
    checks: IndexChecks
    fault: torch.Tensor
    on_device: torch.Tensor
    copied: torch.cuda.Event
    ends_job: bool


class PendingFaults:
    """The faults that are on their way from a GPU, oldest first."""

    def __init__(self) -> None:
        self._arriving: collections.deque[_Arriving] = collections.deque()

    def add(self, checks: IndexChecks, fault: torch.Tensor, ends_job: bool) -> None:
        """`ends_job` if other ranks have taken the step with this one, and can't be told to take it back."""
        if not fault.is_cuda:
            return checks.raise_any(fault, fault)
        copy, copied = fault.to("cpu", non_blocking=True), torch.cuda.Event()
        copied.record()
        self._arriving.append(_Arriving(checks, copy, fault, copied, ends_job))

    def raise_any(self) -> None:
        """Raise the first error among the faults that have arrived."""
        while self._arriving and self._arriving[0].copied.query():
            checks, fault, on_device, _, ends_job = self._arriving.popleft()
            try:
                checks.raise_any(fault, on_device)
            except IndexError as error:
                # Later segments and steps repeat it.
                self._arriving = collections.deque(x for x in self._arriving if x.checks is not checks)
                if ends_job:
                    shutdown.fail(error)
                raise
