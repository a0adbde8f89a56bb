"""From a user's function and example arguments to a `Function`."""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from outjax.errors import TraceError, UsageError
from outjax.files.signature import MAIN, Port, Signature
from outjax.frontend import boundary, import_jaxpr, modules
from outjax.frontend.boundary import Leaf
from outjax.frontend.gradients import pull_back
from outjax.frontend.mistakes import explained, faults_explained
from outjax.frontend.shapes import resolve_shapes, specs_by_leaf
from outjax.ir import Graph, Type, sizes
from outjax.ir.builder import collector_paused
from outjax.ir.types import is_float
from outjax.passes.pipeline import simplify
from outjax.system.progress import progress
from outjax.targets.protocol import Function


def as_arguments(args: Any) -> tuple:
    return tuple(args) if type(args) in (tuple, list) else (args,)


def _traced(call: Callable[..., Any], types: Sequence[Type]) -> tuple[Any, Graph]:
    with progress("Tracing", None), collector_paused():
        with explained():
            jaxpr = jax.make_jaxpr(call)(*(type.abstract() for type in types))
        with faults_explained():
            return jaxpr, import_jaxpr(jaxpr)


def trace_function(
    name: str,
    fn: Callable[..., Any],
    args: Any,
    *,
    shapes: Any,
    constraints: Sequence[str],
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
    keep_unused: bool,
) -> Function:
    if not callable(fn):
        raise UsageError(f"Expected a function or a model, not a {type(fn).__name__}.")
    args = as_arguments(args)
    values, tree = jax.tree.flatten(args)
    names = boundary.choose_names(boundary.input_names(fn, args), input_names, "input_names")
    leaves = [Leaf.of(value, f"The argument {name}") for value, name in zip(values, names)]
    resolved, variables = resolve_shapes(
        names, specs_by_leaf(shapes, args), [leaf.shape for leaf in leaves], constraints
    )
    leaves = [replace(leaf, shape=shape) for leaf, shape in zip(leaves, resolved)]
    examples = [
        boundary.invented_example(
            leaf.type.with_shape(sizes.substitute(leaf.type.shape, variables)), n
        )
        if isinstance(value, jax.ShapeDtypeStruct)
        else leaf.example(value)
        for n, (leaf, value) in enumerate(zip(leaves, values))
    ]
    seen: dict[str, Any] = {}

    def arguments(arrays: Sequence[Any]) -> tuple:
        return jax.tree.unflatten(tree, map(Leaf.unpack, leaves, arrays))

    def call(*arrays: Any) -> list[Any]:
        result = traced(*arguments(arrays))
        derived, results = boundary.output_names(result), jax.tree.leaves(result)
        outputs = [Leaf.of(_as_value(y), f"The result {n}") for y, n in zip(results, derived)]
        if not seen:
            seen.update(names=derived, leaves=outputs)
            seen.update(tree=boundary.describe_tree(result, itertools.count()))
        return [leaf.pack(_as_value(y)) for leaf, y in zip(outputs, results)]

    traced, types = fn, [leaf.type for leaf in leaves]
    try:
        jaxpr, graph = _traced(call, types)
    except TraceError as error:
        if not modules.needs_a_copy(fn, error.__cause__):
            raise
        traced = modules.on_a_copy(fn)
        jaxpr, graph = _traced(call, types)
        # The file would make the same draws, or start from the same state, at every call.
        draws = any(node.op.name.startswith(("random_", "raw_bits")) for node in graph.walk())
        if draws or modules.changes_state(fn, arguments(examples)):
            raise
    if not graph.outputs:
        raise UsageError("The function returns no arrays, so there is nothing to export.")
    if not keep_unused:
        graph = simplify(graph)
    kept = list(range(len(leaves))) if keep_unused else _needed_inputs(graph)
    places = (kept.index(n) if n in kept else -1 for n in range(len(leaves)))
    result_names = boundary.choose_names(seen["names"], output_names, "output_names", names)
    signature = Signature(
        tuple(leaves[n].port(names[n]) for n in kept),
        tuple(leaf.port(name) for leaf, name in zip(seen["leaves"], result_names)),
        boundary.describe_tree(args, iter(range(len(leaves))) if keep_unused else places),
        seen["tree"],
        tuple(constraints),
    )
    if len(kept) < len(leaves):
        call, jaxpr = _without_inputs(call, graph, kept), None
        graph = Graph([graph.inputs[n] for n in kept], graph.outputs)
    inner = fn.func if isinstance(fn, functools.partial) else fn
    title = getattr(inner, "__name__", type(inner).__name__)
    description = inspect.cleandoc(inner.__doc__ or "")
    return Function(
        name, graph, signature, call, tuple(examples[n] for n in kept), title, description, jaxpr
    )


def _as_value(result: Any) -> Any:
    """A free size that is returned is an integer like any other."""
    return jax.numpy.asarray(result) if sizes.is_symbolic(result) else result


def _needed_inputs(graph: Graph) -> list[int]:
    """Those that are read, and those that a free size is measured on."""
    kept = [n for n, x in enumerate(graph.inputs) if graph.uses[x]]
    needed = set(Graph([graph.inputs[n] for n in kept], graph.outputs).size_variables)
    solved = {found.variable for found in sizes.solve([graph.inputs[n].shape for n in kept])}
    if needed <= solved:
        return kept
    return sorted({*kept, *(found.array for found in sizes.solve([x.shape for x in graph.inputs]))})


def _without_inputs(
    call: Callable[..., list], graph: Graph, kept: list[int]
) -> Callable[..., list]:
    def shorter(*arrays: Any) -> list[Any]:
        known = sizes.bind([graph.inputs[n].shape for n in kept], lambda n, a: arrays[n].shape[a])
        variables = dict.fromkeys(graph.size_variables, 1) | known
        given = dict(zip(kept, arrays))
        return call(
            *(
                given[n] if n in given else jax.numpy.zeros(_shape_at(x.shape, variables), x.dtype)
                for n, x in enumerate(graph.inputs)
            )
        )

    return shorter


def _shape_at(shape: tuple, variables: dict[str, Any]) -> tuple:
    fixed = all(isinstance(value, int) for value in variables.values())
    return sizes.substitute(shape, variables) if fixed else shape


def with_its_gradient(function: Function) -> list[Function]:
    """The function, and JAX's own VJP of it."""
    graph, signature = function.imported, function.signature
    inputs = [n for n, x in enumerate(graph.inputs) if is_float(x.dtype)]
    outputs = [n for n, y in enumerate(graph.outputs) if is_float(y.dtype)]
    if not inputs or not outputs:
        raise UsageError("with_gradient=True needs a float input and a float output.")

    def cotangents(ports: Sequence[Port], chosen: list[int]) -> tuple[Port, ...]:
        return tuple(replace(ports[n], name=f"{ports[n].name}_cotangent") for n in chosen)

    name = "vjp" if function.name == MAIN else f"{function.name}_vjp"
    types = [graph.outputs[n].type for n in outputs]
    variables = function.example_sizes()
    examples = [
        boundary.invented_example(type.with_shape(sizes.substitute(type.shape, variables)), n)
        for n, type in enumerate(types)
    ]
    ports = (
        signature.inputs + cotangents(signature.outputs, outputs),
        cotangents(signature.inputs, inputs),
    )
    takes, gives = ({"tuple": list(range(len(side)))} for side in ports)
    call = pull_back(function.call, inputs, outputs)
    gradient = Function(
        name,
        _traced(call, [*(x.type for x in graph.inputs), *types])[1],
        Signature(*ports, takes, gives, signature.constraints),
        call,
        (*function.examples, *examples),
    )
    return [replace(function, signature=replace(signature, gradient=name)), gradient]


def port_arrays(function: Function, args: Any, what: str) -> list[np.ndarray]:
    """Further arguments for a traced function, as one array for each input port."""
    values = jax.tree.leaves(as_arguments(args))
    places = jax.tree.leaves(_leaf_places(function.signature.input_tree))
    if len(values) != len(places):
        raise UsageError(f"{what} has {len(values)} arrays, and the function takes {len(places)}.")
    arrays = [Leaf.of(x, what).example(x) for x, place in zip(values, places) if place >= 0]
    for array, port in zip(arrays, function.signature.inputs):
        fits = all(isinstance(n, str) or n == size for n, size in zip(port.shape, array.shape))
        if not fits or (array.ndim, array.dtype.name) != (len(port.shape), port.dtype):
            raise UsageError(f"{what} gives {Type.of(array)} for the input {port}.")
    return arrays


def _leaf_places(tree: Any) -> Any:
    if not isinstance(tree, dict):
        return tree
    kind = next(key for key in tree if key != "name")
    return [_leaf_places(child if kind in ("tuple", "list") else child[1]) for child in tree[kind]]
