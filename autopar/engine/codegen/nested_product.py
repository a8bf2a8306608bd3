"""The generators of products that sum over a nest of loops, as a convolution does over taps and channels.

Windows overlap, so packing them would copy each element many times: the left operand is read where it lies.
A convolution has many rows and a short sum. The gradient of its kernel has few rows and a long sum.
"""

from .body import Frame
from .long_sums import LongSums
from .nesting import choose_nesting
from .short_sums import ShortSums
from .target import Target


class NestedProductGenerator:
    def __init__(self, frame: Frame, target: Target) -> None:
        nesting = choose_nesting(frame.kernel, target)
        self.generate = (ShortSums if nesting.gathers_rows else LongSums)(frame, target, nesting).generate
