"""From a user's function and example arguments to a `Function`."""

import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from outjax.errors import OutjaxError, TraceError, UsageError
from outjax.exporting.free_sizes import Change, advice
from outjax.files.signature import MAIN, Port, Signature, StateVariable
from outjax.frontend import boundary, compat, import_jaxpr, keras_models
from outjax.frontend.boundary import Leaf
from outjax.frontend.gradients import pull_back, replaced
from outjax.frontend.mistakes import explained, faults_explained
from outjax.frontend.shapes import one_for_each, resolve_shapes, specs_by_leaf
from outjax.frontend.state import Model, Variable, holds_state, refuse_writes, without_hijax
from outjax.ir import Graph, Type, sizes
from outjax.ir.builder import collector_paused
from outjax.ir.types import is_float
from outjax.passes.pipeline import simplify
from outjax.system.progress import progress
from outjax.targets.protocol import Function

Flat = Callable[..., list[Any]]


def as_arguments(args: Any) -> tuple:
    return tuple(args) if type(args) in (tuple, list) else (args,)


def _jaxpr_of(call: Flat, types: Sequence[Type]) -> Any:
    with progress("Tracing", None), collector_paused(), explained():
        return jax.make_jaxpr(call)(*(type.abstract() for type in types))


def _imported(jaxpr: Any) -> Graph:
    with progress("Tracing", None), collector_paused(), faults_explained():
        return import_jaxpr(jaxpr)


def graph_of(call: Flat, types: Sequence[Type]) -> Graph:
    return _imported(_jaxpr_of(call, types))


class Result(NamedTuple):
    """What a function returns."""

    tree: Any  # as a `Signature` has it
    names: list[str]
    leaves: list[Leaf]


class Traced(NamedTuple):
    """A function from the arguments' arrays and some variables, to its results' and theirs."""

    call: Flat
    jaxpr: Any
    graph: Graph
    result: Result
    next_state: list[Leaf]


class Tracer:
    """One of the user's functions, with its examples."""

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Any,
        *,
        shapes: Any,
        constraints: Sequence[str],
        input_names: Sequence[str] | None,
        output_names: Sequence[str] | None,
        has_state: bool,
    ) -> None:
        if not callable(fn):
            raise UsageError(f"Expected a function or a model, not a {type(fn).__name__}.")
        self._fn, self._constraints, self._output_names = fn, tuple(constraints), output_names
        self._given = given = as_arguments(args)
        # With `state`, an argument that is a model or its state is closed over.
        self._positions = [n for n, x in enumerate(given) if not (has_state and holds_state(x))]
        self._args = args = jax.tree.map(without_hijax, tuple(given[n] for n in self._positions))
        if len(args) < len(given):
            specs = one_for_each(shapes, given)
            shapes = tuple(specs[n] for n in self._positions)
        parameters = list(itertools.islice(keras_models.parameter_names(fn), len(given)))
        closed_over = [(x, (name,)) for x, name in zip(given, parameters) if holds_state(x)]
        self.roots = [(fn, ()), *(closed_over if has_state else ())]
        derived = boundary.input_names([parameters[n] for n in self._positions], args)
        derived = keras_models.input_names(fn, args) or derived
        self._names = names = boundary.choose_names(derived, input_names, "input_names")
        values = jax.tree.leaves(args)
        self._refs = {n: names[n] for n, x in enumerate(values) if isinstance(x, jax.Ref)}
        values = [x[...] if n in self._refs else x for n, x in enumerate(values)]
        leaves = [Leaf.of(value, f"The argument {name}") for value, name in zip(values, names)]
        resolved, variables = resolve_shapes(
            names, specs_by_leaf(shapes, args), [leaf.shape for leaf in leaves], constraints
        )
        self._sizes = variables
        self._leaves = [replace(leaf, shape=shape) for leaf, shape in zip(leaves, resolved)]
        self._examples = [
            boundary.invented_example(
                leaf.type.with_shape(sizes.substitute(leaf.type.shape, variables)), n
            )
            if isinstance(value, jax.ShapeDtypeStruct)
            else leaf.example(value)
            for n, (leaf, value) in enumerate(zip(self._leaves, values))
        ]
        self._traces: dict[tuple, Traced] = {}

    def _apply(self, arrays: Sequence[Any]) -> Any:
        values = list(map(Leaf.unpack, self._leaves, arrays))
        values = [jax.new_ref(x) if n in self._refs else x for n, x in enumerate(values)]
        args = jax.tree.unflatten(jax.tree.structure(self._args), values)
        given = replaced(self._given, self._positions, args)
        call = functools.partial(keras_models.call, self._fn, given)
        if self._refs:
            refuse_writes(call, list(self._refs.values()))
        return call()

    def trace(self, model: Model, state: Sequence[Variable]) -> Traced:
        leaves = [variable.leaf_type() for variable in state]
        if (key := (*state, *leaves)) not in self._traces:
            try:
                self._traces[key] = self._trace(model, state, leaves)
            except TraceError as error:
                if not self._sizes:
                    raise
                attempt = functools.partial(self._attempt, model, state, leaves)
                raise advice(error, self._sizes, self._constraints, attempt) from error.__cause__
        return self._traces[key]

    def _attempt(
        self, model: Model, state: Sequence[Variable], leaves: list[Leaf], change: Change
    ) -> Exception | None:
        other = copy.copy(self)
        try:
            scope = change.scope(self._constraints)
            specs = (change.applied(", ".join(map(str, leaf.shape))) for leaf in self._leaves)
            other._leaves = [
                replace(leaf, shape=tuple(jax.export.symbolic_shape(spec, scope=scope)))
                for leaf, spec in zip(self._leaves, specs)
            ]
            other._trace(model, state, leaves)
        except (OutjaxError, ValueError) as error:
            return error
        return None

    def _trace(self, model: Model, state: Sequence[Variable], leaves: list[Leaf]) -> Traced:
        count = len(self._leaves)
        seen: list[tuple[Result, list[Leaf]]] = []

        def call(*arrays: Any) -> list[Any]:
            before = dict(zip(state, map(Leaf.unpack, leaves, arrays[count:])))
            result, after = model.call(lambda: self._apply(arrays[:count]), before)
            names = boundary.output_names(result)
            values = [*map(_as_value, (*jax.tree.leaves(result), *after.values()))]
            labels = [*(f"The result {name}" for name in names), *(v.name for v in state)]
            outputs = list(map(Leaf.of, values, labels))
            tree = boundary.describe_tree(result, itertools.count())
            seen.append((Result(tree, names, outputs[: len(names)]), outputs[len(names) :]))
            return [leaf.pack(y) for leaf, y in zip(outputs, values)]

        jaxpr = _jaxpr_of(call, [leaf.type for leaf in (*self._leaves, *leaves)])
        if model.note_refs(jaxpr):
            return self._trace(model, state, leaves)
        lost = next((name for name, x in zip(self._names, self._leaves) if x.loses_sharding), None)
        if lost and any(eqn.primitive.name == "shard_map" for eqn in compat.equations(jaxpr)):
            raise UsageError(
                f"{lost} is sharded along a free size, which must divide among the devices.\n"
                '  Give it as a multiple, as in shapes="4*b, ...".'
            )
        return Traced(call, jaxpr, _imported(jaxpr), *seen[0])

    def remembers(self, model: Model) -> bool:
        """Whether a second call's result depends on the first call's arguments."""
        count = len(self._leaves)

        def twice(*arrays: Any) -> list[Any]:
            def second() -> Any:
                self._apply(arrays[:count])
                return self._apply(arrays[count:])

            values = map(_as_value, jax.tree.leaves(model.call(second, {})[0]))
            return [Leaf.of(y, "A result").pack(y) for y in values]

        graph = simplify(graph_of(twice, [leaf.type for leaf in self._leaves] * 2))
        return any(graph.uses[x] for x in graph.inputs[:count])

    def function(
        self, name: str, model: Model, state: Sequence[Variable], keep_unused: bool
    ) -> Function:
        call, jaxpr, graph, result, _ = self.trace(model, state)
        if not graph.outputs:
            raise UsageError("The function returns no arrays, so there is nothing to export.")
        leaves, names = self._leaves, self._names
        kept = list(range(len(leaves)))
        if not keep_unused:
            graph = simplify(graph)
            kept = [n for n in _needed_inputs(graph) if n < len(leaves)]
        places = (kept.index(n) if n in kept else -1 for n in range(len(leaves)))
        derived = keras_models.output_names(self._fn, result.names)
        result_names = boundary.choose_names(derived, self._output_names, "output_names", names)
        signature = Signature(
            tuple(leaves[n].port(names[n]) for n in kept),
            tuple(leaf.port(name) for leaf, name in zip(result.leaves, result_names)),
            boundary.describe_tree(self._args, iter(kept) if keep_unused else places),
            result.tree,
            self._constraints,
        )
        stored = _stored(state, [*names, *result_names])
        signature = replace(signature, state=stored, state_is_internal=bool(stored))
        examples = (*(self._examples[n] for n in kept), *(v.initial_value() for v in stored))
        if len(kept) < len(leaves):
            kept += range(len(leaves), len(graph.inputs))
            call, jaxpr = _without_inputs(call, graph, kept), None
            graph = Graph([graph.inputs[n] for n in kept], graph.outputs)
        inner = self._fn.func if isinstance(self._fn, functools.partial) else self._fn
        title = getattr(inner, "__name__", type(inner).__name__)
        description = inspect.cleandoc(inner.__doc__ or "")
        signature = signature.with_state_as_ports()
        return Function(name, graph, signature, call, examples, title, description, jaxpr)


def _stored(state: Sequence[Variable], taken: Sequence[str]) -> tuple[StateVariable, ...]:
    names = boundary.choose_names([boundary.joined(v.name) for v in state], None, "state", taken)
    nexts = boundary.choose_names([f"next_{x}" for x in names], None, "state", [*taken, *names])
    leaves = [variable.leaf_type() for variable in state]
    return tuple(
        StateVariable.of(leaf.port(name), next_name, leaf.example(variable.initial))
        for variable, leaf, name, next_name in zip(state, leaves, names, nexts)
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
        graph_of(call, [*(x.type for x in graph.inputs), *types]),
        Signature(*ports, takes, gives, signature.constraints),
        call,
        (*function.examples, *examples),
    )
    return [replace(function, signature=replace(signature, gradient=name)), gradient]


def port_arrays(function: Function, args: Any, what: str) -> list[np.ndarray]:
    """Further arguments for a traced function, as an array for each port but the state's."""
    signature = function.signature
    signature = signature.with_state_inside() if signature.state else signature
    given = [x for x in as_arguments(args) if not (signature.state and holds_state(x))]
    values, places = jax.tree.leaves(given), jax.tree.leaves(_leaf_places(signature.input_tree))
    if len(values) != len(places):
        raise UsageError(f"{what} has {len(values)} arrays, and the function takes {len(places)}.")
    arrays = [Leaf.of(x, what).example(x) for x, place in zip(values, places) if place >= 0]
    for array, port in zip(arrays, signature.inputs):
        fits = all(isinstance(n, str) or n == size for n, size in zip(port.shape, array.shape))
        if not fits or (array.ndim, array.dtype.name) != (len(port.shape), port.dtype):
            raise UsageError(f"{what} gives {Type.of(array)} for the input {port}.")
    return arrays


def _leaf_places(tree: Any) -> Any:
    if not isinstance(tree, dict):
        return tree
    kind = next(key for key in tree if key != "name")
    return [_leaf_places(child if kind in ("tuple", "list") else child[1]) for child in tree[kind]]
