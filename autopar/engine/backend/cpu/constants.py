"""The limits and tables that the lowering, the code generators and the kernel model share."""

CACHED_ELEMENTS = 1 << 16
"""The most elements that stay in the cache between two passes of a kernel over them."""

SHORT_SUM = 256
"""The most float32 terms that one float32 accumulator adds. Longer sums are added in float64."""

FEW_CHANNELS = 12
"""The fewest channels that make a convolution's K loop long enough.

An image with fewer is read from a padded copy, in which a row of taps and the channels form one loop.
"""

VECTORIZED_FLOAT32 = {
    "exp": 22,
    "expm1": 22,
    "log": 25,
    "tanh": 25,
    "sigmoid": 28,
    "sin": 33,
    "cos": 33,
    "log1p": 35,
    "erf": 60,
}
"""The transcendental functions that have vector code in float32, and the time of each in additions.

In float64 they call the C library for each element.
"""

C_LIBRARY_ONLY = (
    "power",
    "log2",
    "log10",
    "erfc",
    "tan",
    "asin",
    "acos",
    "atan2",
    "sinh",
    "cosh",
    "asinh",
    "acosh",
    "atanh",
)
"""The functions that call the C library for each element in every dtype."""
