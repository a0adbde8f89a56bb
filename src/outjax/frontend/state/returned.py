"""State that a function closes over and returns anew, as Linen, Equinox and Haiku have it."""

from collections.abc import Sequence
from typing import Any

import jax

from outjax.errors import UsageError
from outjax.frontend.state import libraries
from outjax.frontend.state.places import Holder


def _outline(entries: dict) -> Any:
    return jax.tree.structure(entries)


def _origin(name: Any, new: dict | None, dicts: Sequence[Holder]) -> Holder | None:
    """The dict that `new` is the next value of."""
    if not new:
        return None
    alike = [x for x in dicts if x.entries().keys() == new.keys()]
    alike = [x for x in alike if _outline(x.entries()) == _outline(new)]
    alike = [x for x in alike if x.path[-1:] == (name,)] or alike
    if len(alike) > 1:
        names = " and ".join(".".join(x.path) for x in alike[:2])
        raise UsageError(
            f"The function returns new state, and {names} could both be the old one.\n"
            "  Let it close over only one of them."
        )
    return alike[0] if alike else None


def write_back(result: Any, dicts: Sequence[Holder]) -> tuple[Any, dict[Holder, dict]]:
    """Of `(*results, new_state)`: the results, and the new entries of each closed-over dict."""
    if type(result) is not tuple or len(result) < 2:
        return result, {}
    *others, last = result
    collections = {"state": last} if libraries.is_equinox_state(last) else libraries.as_dict(last)
    updates, rest = {}, {}
    for name, collection in (collections or {}).items():
        new = libraries.as_dict(collection)
        if (holder := _origin(name, new, dicts)) and new:
            updates[holder] = new
        else:
            rest[name] = collection
    if not updates and (holder := _origin(None, collections, dicts)) and collections:
        updates, rest = {holder: collections}, {}  # it is one collection, not a dict of them
    if not updates:
        return result, {}
    others += [rest] if rest else []
    return (others[0] if len(others) == 1 else tuple(others)), updates
