"""Collectives, for a program that `vmap` runs once for each device of a mesh.

Each is written in terms of every peer's value, which under `vmap` costs nothing to gather.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax.ir.types import I32

Groups = Sequence[Sequence[int]] | None


class Peers(NamedTuple):
    """The devices that a collective joins, as one of them sees it."""

    axes: tuple[tuple[Hashable, int], ...]  # their names under `vmap`, and their lengths
    groups: Groups = None

    def _index_on_axes(self) -> Array:
        indices = [(lax.axis_index(name), n) for name, n in self.axes if n > 1]
        return functools.reduce(lambda total, x: total * x[1] + x[0], indices, jnp.int32(0))

    def _for_this_device(self, table: Callable[[Sequence[int], int], Any]) -> Array:
        rows = {device: table(group, device) for group in self.groups or () for device in group}
        return _pick(np.array([rows[n] for n in sorted(rows)], I32), self._index_on_axes())

    @property
    def position(self) -> Array:
        if self.groups is None:
            return self._index_on_axes()
        return self._for_this_device(lambda group, device: group.index(device))

    def gather(self, x: Array) -> Array:
        x = x[None]
        for name, length in reversed(self.axes):
            x = lax.all_gather(x, name, tiled=True) if length > 1 else x
        return x if self.groups is None else _pick(x, self._for_this_device(lambda g, _: g))

    def share(self, x: Array, axis: int, count: int) -> Array:
        """This device's piece of an axis."""
        pieces = x.reshape(*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :])
        return _pick(pieces, self.position, axis)


def _pick(x: Any, index: Array, axis: int = 0) -> Array:
    return jnp.take(x, index, axis, mode="clip")


def _joined(stack: Array, axis: int) -> Array:
    return lax.collapse(jnp.moveaxis(stack, 0, axis), axis, axis + 2)


def _all_reduce(combine: Callable[..., Array], peers: Peers, *xs: Array, **params: Any) -> list:
    own = [axis + 1 for axis in params["axes"] if isinstance(axis, int)]
    return [combine(peers.gather(x), (0, *own)).astype(x.dtype) for x in xs]


def _reduce_scatter(combine: Callable[..., Array], peers: Peers, x: Array, **params: Any) -> list:
    stack = peers.gather(x)
    return [peers.share(combine(stack, 0).astype(x.dtype), params["scatter_dimension"], len(stack))]


def _all_gather(peers: Peers, x: Array, *, all_gather_dimension: int, **_: Any) -> list:
    return [jnp.moveaxis(peers.gather(x), 0, all_gather_dimension)]


def _all_to_all(peers: Peers, x: Array, *, split_axis: int, concat_axis: int, **_: Any) -> list:
    stack = peers.gather(x)
    return [_joined(peers.share(stack, split_axis + 1, len(stack)), concat_axis)]


def _permute(peers: Peers, *xs: Array, perm: Sequence[Sequence[int]], **_: Any) -> list:
    """A device that nothing is sent to gets zeros."""
    stacks = [peers.gather(x) for x in xs]
    sources = {target: source for source, target in perm}
    source = _pick(
        np.array([sources.get(n, -1) for n in range(len(stacks[0]))], I32), peers.position
    )
    return [jnp.where(source < 0, jnp.zeros((), x.dtype), _pick(x, source)) for x in stacks]


def _ragged_all_to_all(peers: Peers, x: Array, output: Array, *tables: Array, **_: Any) -> list:
    stack = peers.gather(x)
    starts, lengths, places = (peers.share(peers.gather(t), 1, len(stack)) for t in tables[:3])
    starts += lax.iota(starts.dtype, len(stack))[:, None] * x.shape[0]
    offsets = lax.iota(places.dtype, output.shape[0])[:, None] - places.ravel()
    inside = (offsets >= 0) & (offsets < lengths.ravel())
    rows = _pick(_joined(stack, 0), jnp.where(inside, starts.ravel() + offsets, 0).sum(1))
    return [jnp.where(jnp.expand_dims(inside.any(1), range(1, x.ndim)), rows, output)]


# By the primitive's name. A result need only have the right elements in the right order.
COLLECTIVES: dict[str, Callable[..., list[Array]]] = {
    **dict.fromkeys(
        ("psum", "psum_invariant", "unreduced_psum"), functools.partial(_all_reduce, jnp.sum)
    ),
    **dict.fromkeys(("pmax", "unreduced_pmax"), functools.partial(_all_reduce, jnp.max)),
    **dict.fromkeys(("pmin", "unreduced_pmin"), functools.partial(_all_reduce, jnp.min)),
    "reduce_scatter": functools.partial(_reduce_scatter, jnp.sum),
    "unreduced_reduce_scatter": functools.partial(_reduce_scatter, jnp.sum),
    "pmax_scatter": functools.partial(_reduce_scatter, jnp.max),
    "pmin_scatter": functools.partial(_reduce_scatter, jnp.min),
    **dict.fromkeys(("all_gather", "all_gather_invariant", "all_gather_reduced"), _all_gather),
    "all_to_all": _all_to_all,
    "ragged_all_to_all": _ragged_all_to_all,
    "ppermute": _permute,
    "pbroadcast": lambda peers, x, *, source, **_: [peers.gather(x)[source]],
    "axis_index": lambda peers, **_: [peers.position],
}
