"""What the user has promised of a program's values, which no analysis could prove."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from outjax.ir import CONSTANT, Node
from outjax.passes.analysis.ranges import may_be_nan

_HAS_NO_NAN = ContextVar("has_no_nan", default=False)


@contextlib.contextmanager
def assuming_no_nan(is_promised: bool) -> Iterator[None]:
    token = _HAS_NO_NAN.set(is_promised)
    try:
        yield
    finally:
        _HAS_NO_NAN.reset(token)


def needs_nan_guard(node: Node) -> bool:
    """For a kernel that mistreats NaN. The program's own tests for NaN ask `may_be_nan`."""
    return (node.op is CONSTANT or not _HAS_NO_NAN.get()) and may_be_nan(node)
