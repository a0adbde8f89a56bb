"""Sending a jitted function to worker processes, each of which compiles it once."""

import collections
import pkgutil
import uuid
import weakref
from collections.abc import Callable
from typing import Any

_by_token: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_received: collections.deque = collections.deque(maxlen=32)  # kept alive between a pool's tasks


def _revive(token: str, rebuild: Callable[[], Any]) -> Any:
    if (function := _by_token.get(token)) is None:
        function = _by_token[token] = rebuild()
        _received.append(function)
    return function


def _is_named(function: Any) -> bool:
    """Whether the decorator took the name of what it wraps."""
    try:
        return pkgutil.resolve_name(f"{function.__module__}:{function.__qualname__}") is function
    except (AttributeError, ImportError, ValueError):
        return False


def make_picklable(function: Any, recipe: Callable[[], Any]) -> None:
    token = uuid.uuid4().hex
    _by_token[token] = function

    # multiprocessing finds a function of the main script by name, and joblib sends its code.
    # Each does just that with this one.
    def rebuild() -> Any:
        return recipe()

    rebuild.__module__ = getattr(function, "__module__", "")
    rebuild.__qualname__ = f"{getattr(function, '__qualname__', '')}._rebuild"

    def reduce(_protocol: int) -> Any:
        if not _is_named(function):
            return _revive, (token, recipe)
        if function.__module__ != "__main__":
            return function.__qualname__
        return _revive, (token, rebuild)

    vars(function).update(_rebuild=rebuild, __reduce_ex__=reduce)
