"""What a rewrite or a kernel may assume of a value. Each such assumption is asked of this package.

`ranges` and `magnitudes` look at where a value comes from, and `sensitivity` at who reads it.
"""

from outjax.passes.analysis.magnitudes import (
    follows_layer,
    has_digits_to_spare,
    is_moderate,
    is_tame,
)
from outjax.passes.analysis.promises import assuming_no_nan, needs_nan_guard
from outjax.passes.analysis.ranges import (
    Range,
    dtype_range,
    lies_within,
    may_be_empty,
    may_be_nan,
    value_range,
)
from outjax.passes.analysis.sensitivity import Edge, edges_read

__all__ = [
    "Edge",
    "Range",
    "assuming_no_nan",
    "dtype_range",
    "edges_read",
    "follows_layer",
    "has_digits_to_spare",
    "is_moderate",
    "is_tame",
    "lies_within",
    "may_be_empty",
    "may_be_nan",
    "needs_nan_guard",
    "value_range",
]
