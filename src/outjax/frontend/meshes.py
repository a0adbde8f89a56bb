"""`shard_map` on one device: each axis of its mesh becomes an axis of `vmap`.

The body goes through the IR first, which knows nothing of devices, and is traced again from there.
"""

import contextvars
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
from jax import Array

from outjax.errors import Refusal
from outjax.frontend.collectives import COLLECTIVES, Peers
from outjax.frontend.importer import Importer, expand, rule
from outjax.ir import Graph, Node, Op, Type, evaluate

Spec = tuple[tuple[Hashable, ...], ...]  # for each axis of an array, those of the mesh that cut it
Axes = tuple[tuple[Hashable, int], ...]

# The lengths of the axes that the `shard_map`s round this point have taken.
_manual: contextvars.ContextVar[Mapping[Hashable, int]] = contextvars.ContextVar("manual")


def _under_vmap(name: Hashable) -> Hashable:
    """Not the name itself, which a mesh in the caller's context may still hold."""
    return f"outjax {name}"


def _run_collective(*xs: Array, name: str, axes: Axes, params: tuple, types: tuple) -> list[Array]:
    options = dict(params)
    peers = Peers(tuple((_under_vmap(x), n) for x, n in axes), options.get("axis_index_groups"))
    results = COLLECTIVES[name](peers, *xs, **options)
    return [y.reshape(type.shape) for y, type in zip(results, types, strict=True)]


def _shards(x: Array, spec: Spec, axes: Axes, local: Type) -> Array:
    """With an axis in front for each of the mesh's that cuts it, in the mesh's order."""
    labels: list[Any] = [x for n, names in enumerate(spec) for x in (*names, n)]
    lengths: dict[Any, Any] = dict(axes) | dict(enumerate(local.shape))
    order = [labels.index(label) for label in lengths if label in labels]
    return x.reshape([lengths[label] for label in labels]).transpose(order)


def _whole(shards: Array, spec: Spec, summed: Sequence[Hashable], axes: Axes) -> Array:
    """Of an array with all the mesh's axes in front. Along the others, devices agree."""
    names, cutting = [name for name, _ in axes], [name for names in spec for name in names]
    for axis, name in reversed(list(enumerate(names))):
        if name in summed:
            shards = shards.sum(axis, dtype=shards.dtype)
        elif name not in cutting:
            shards = jax.lax.index_in_dim(shards, 0, axis, keepdims=False)
    labels: list[Any] = [*(name for name in names if name in cutting), *range(len(spec))]
    lengths = dict(zip(labels, shards.shape))
    groups = [(*names, n) for n, names in enumerate(spec)]
    moved = shards.transpose([labels.index(label) for group in groups for label in group])
    return moved.reshape([math.prod(lengths[label] for label in group) for group in groups])


def _run_sharded(
    *xs: Array, body: Graph, axes: Axes, inputs: Sequence[Spec], outputs: Sequence[tuple]
) -> list[Array]:
    def function(*shards: Array) -> list[Array]:
        return evaluate(body, shards)

    for name, length in reversed(axes):
        in_axes = tuple(0 if any(name in names for names in spec) else None for spec in inputs)
        function = jax.vmap(function, in_axes, axis_name=_under_vmap(name), axis_size=length)
    shards = [_shards(x, spec, axes, local.type) for x, spec, local in zip(xs, inputs, body.inputs)]
    return [_whole(y, spec, summed, axes) for y, (spec, summed) in zip(function(*shards), outputs)]


# These live only inside the body of the outermost `shard_map`, until that is traced again.
_collective = Op("collective", _run_collective)
_sharded = Op("sharded", _run_sharded)


def _as_tuple(names: Any) -> tuple:
    return names if isinstance(names, tuple) else (names,)


@rule(*COLLECTIVES, keys=True)
def _import_collective(b: Importer, *operands: Node, **params: Any) -> Node | list[Node]:
    names = _as_tuple(params["axes"] if "axes" in params else params["axis_name"])
    if b.eqn.primitive.name == "ppermute":  # XLA numbers its devices in the mesh's order
        names = tuple(name for name in _manual.get() if name in names)
    axes = tuple((x, _manual.get({})[x]) for x in names if not isinstance(x, int))
    name, types = b.eqn.primitive.name, tuple(b.results)
    attrs = {"name": name, "axes": axes, "params": tuple(params.items()), "types": types}
    if not axes:  # under a user's `vmap`, a sum may be left with only the array's own
        return expand(b, _run_collective, *operands, **attrs)
    return b.make(_collective, operands, attrs, b.results)


@rule("shard_map", keys=True)
def _import_shard_map(
    b: Importer,
    *operands: Node,
    mesh: Any,
    jaxpr: Any,
    in_specs: Any,
    out_specs: Any,
    **params: Any,
) -> Node | list[Node]:
    if any(spec.unreduced for spec in in_specs):
        raise Refusal(
            "shard_map takes an unreduced array, whose terms are gone once it is summed.",
            "Reduce it first, or join the two shard_maps.",
        )
    outer = _manual.get({})
    taken = params.get("newly_manual_axes") or params["manual_axes"]
    lengths = {name: mesh.shape[name] for name in mesh.axis_names if name in taken - outer.keys()}
    axes = tuple((name, length) for name, length in lengths.items() if length > 1)

    def cuts(spec: Any, rank: int) -> Spec:
        entries = (*spec.partitions, *[None] * (rank - len(spec.partitions)))
        return tuple(tuple(x for x in _as_tuple(names) if x in dict(axes)) for names in entries)

    token = _manual.set({**outer, **lengths})
    try:
        body = b.region_of(jaxpr)
    finally:
        _manual.reset(token)
    attrs = {
        "body": body,
        "axes": axes,
        "inputs": tuple(cuts(spec, x.rank) for spec, x in zip(in_specs, operands)),
        "outputs": tuple((cuts(s, y.rank), s.unreduced) for s, y in zip(out_specs, b.results)),
    }
    if outer:
        return b.make(_sharded, operands, attrs, b.results)
    return expand(b, _run_sharded, *operands, **attrs)
