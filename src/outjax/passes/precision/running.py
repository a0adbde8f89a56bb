"""Running a graph in JAX a node at a time. Equal layers share one compilation."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback

from outjax.ir import CONSTANT, PART, Builder, Graph, Node, Op, sizes
from outjax.ir.evaluator import specialise
from outjax.ir.staging import pinned_config
from outjax.ops.declare import like_first
from outjax.system.progress import progress

Arrays = Sequence[np.ndarray]
Watcher = Callable[[Node, np.ndarray], np.ndarray]


def _tapped(region: Graph, watched: Collection[Node], watch: Watcher) -> Graph:
    """The region with a call back to `watch` at each watched value."""

    def tap(x: Any, *, node: Node) -> Any:
        result = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return io_callback(lambda values: watch(node, np.asarray(values)), result, x, ordered=True)

    op, b = Op("tap", tap, like_first), Builder()
    values: dict[Node, Node] = {}
    for node in (*region.inputs, *region.nodes):
        if node in region.inputs:
            new = b.input(node.type)
        else:
            inner = {name: _tapped(x, watched, watch) for name, x in node.regions.items()}
            new = b.make(
                node.op, [values[x] for x in node.inputs], {**node.attrs, **inner}, node.result
            )
        values[node] = b(op, new, node=node) if node in watched else new
    return b.finish(values[y] for y in region.outputs)


class Runner:
    """`watch(node, values)` sees each watched value, in loops too, and gives what to go on with."""

    def __init__(self, graph: Graph, watched: Collection[Node] = (), watch: Any = None) -> None:
        self.graph, self.watched, self.watch = graph, watched, watch
        self._compiled: dict[tuple, Callable[..., Any]] = {}

    def _compile(self, node: Node, variables: Mapping[str, int], operands: Arrays) -> Callable:
        def fixed(value: Any) -> Any:
            if not isinstance(value, Graph):
                return sizes.substitute(value, variables)
            value = _tapped(value, self.watched, self.watch) if self.watched else value
            return specialise(value, variables)

        compute = functools.partial(node.op.compute, **{k: fixed(v) for k, v in node.attrs.items()})
        if not node.regions:
            return jax.jit(compute)
        # A body's weights become arguments, or XLA would copy them and fold what decodes them.
        traced, results = jax.make_jaxpr(compute, return_shape=True)(*operands)
        run = jax.jit(functools.partial(jax.core.eval_jaxpr, traced.jaxpr))
        return lambda *xs: jax.tree.unflatten(jax.tree.structure(results), run(traced.consts, *xs))

    def _compute(self, node: Node, variables: Mapping[str, int], operands: Arrays) -> Any:
        if node.op in (CONSTANT, PART):
            return node.op.compute(*operands, **node.attrs)
        types = [x.type for x in node.inputs]
        key = (node.op, *node.attrs.items(), *types, *variables.items())
        with pinned_config([*types, *node.types, *_inner_types(node)], node.attrs):
            if key not in self._compiled:
                self._compiled[key] = self._compile(node, variables, operands)
            return self._compiled[key](*operands)

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        graph = self.graph
        variables = sizes.bind([x.shape for x in graph.inputs], lambda n, a: inputs[n].shape[a])
        values, unread = dict(zip(graph.inputs, inputs, strict=True)), graph.uses.copy()
        with jax.default_device(jax.devices("cpu")[0]):
            for node in (*graph.inputs, *graph.nodes):
                if node not in values:
                    values[node] = self._compute(node, variables, [values[x] for x in node.inputs])
                if node in self.watched:
                    values[node] = self.watch(node, np.asarray(values[node]))
                for x in set(node.inputs):
                    unread[x] -= 1
                    if not unread[x]:
                        del values[x]
        return [np.asarray(values[y]) for y in graph.outputs]


def _inner_types(node: Node) -> list:
    return [type for region in node.regions.values() for x in region.walk() for type in x.types]


def observe(
    graph: Graph, samples: Sequence[Arrays], watched: Collection[Node], watch: Watcher
) -> None:
    run = Runner(graph, watched, watch)
    with progress("Measuring ranges", None):
        for sample in samples:
            run(*sample)
