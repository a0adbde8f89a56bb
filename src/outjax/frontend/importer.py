"""Walking a jaxpr, with one rule for each primitive."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from outjax import ops
from outjax.errors import Problem, Refusal, Source, UnsupportedOpError
from outjax.frontend import compat, private
from outjax.frontend.mistakes import undecided_size
from outjax.frontend.sources import source_of
from outjax.ir import Builder, Graph, Node, Op, Trait, Type
from outjax.ir.staging import pinned_config
from outjax.ir.types import BOOL, U32
from outjax.ops.declare import PRIMITIVE_OPS

F = TypeVar("F", bound=Callable[..., Any])
_RULES: dict[str, Callable[..., Any]] = {}
_KEY_AWARE: set[str] = set()


def rule(*primitives: str, keys: bool = False) -> Callable[[F], F]:
    """Decorator: `rule(importer, *nodes, **params)`. With `keys` it takes key data as it is."""

    def add(function: F) -> F:
        _RULES.update(dict.fromkeys(primitives, function))
        _KEY_AWARE.update(primitives if keys else ())
        return function

    return add


def jax_rule(*primitives: str) -> Callable[[F], F]:
    """Decorator: a rule written in JAX, whose keyword-only parameters come from the equation."""

    def add(function: F) -> F:
        rule(*primitives)(
            lambda b, *nodes, **params: expand(b, function, *nodes, **_wanted(b, function, params))
        )
        return function

    return add


def has_rule(primitive: str) -> bool:
    return primitive in _RULES or primitive in PRIMITIVE_OPS


def is_key(aval: Any) -> bool:
    dtype = getattr(aval, "dtype", BOOL)
    return not isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jax.dtypes.prng_key)


def type_of(aval: Any) -> Type:
    """A key is its two words. Tokens and the tangents of integers carry nothing: they are bools."""
    if is_key(aval):
        return Type((*aval.shape, 2), U32)
    dtype = getattr(aval, "dtype", BOOL)
    carries_nothing = not isinstance(dtype, np.dtype) or dtype == jax.dtypes.float0
    return Type(tuple(getattr(aval, "shape", ())), BOOL if carries_nothing else dtype)


def require_threefry(aval: Any) -> None:
    if (name := private.key_implementation(aval.dtype).name) != "threefry2x32":
        raise Refusal(
            f"Random keys of type {name} give bits that only XLA can reproduce.",
            'Make the key with jax.random.key(seed, impl="threefry2x32").',
        )


def threefry_settings(eqn: Any) -> dict[str, bool]:
    """What a random primitive takes from the configuration that it was traced under."""
    if not eqn.primitive.name.startswith(("random_", "raw_bits")):
        return {}
    with eqn.ctx.manager:
        return {"threefry_partitionable": compat.threefry_partitionable()}


def plain(value: Any) -> Any:
    """A parameter as a hashable attribute of Python's own types."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return plain(value.tolist())
    if type(value) in (tuple, list):
        return tuple(map(plain, value))
    return value


@functools.cache
def _keyword_names(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]


def _wanted(b: "Importer", function: Callable[..., Any], params: Mapping[str, Any]) -> dict:
    return {
        name: b.region_of(params[name]) if compat.is_jaxpr(params[name]) else params[name]
        for name in _keyword_names(function)
        if name in params
    }


class Importer(Builder):
    """A builder that also knows the equation being translated."""

    def __init__(
        self,
        source: Source | None = None,
        effects: list[Problem] | None = None,
        whole: Sequence[str] = (),
        is_definition: bool = False,
    ) -> None:
        super().__init__(source=source)
        self.is_definition = is_definition  # our own code, which need not round as XLA does
        self.whole = whole  # the jitted functions that become composites
        # Refusals of ops that matter even when nothing reads their results.
        self.effects: list[Problem] = [] if effects is None else effects
        self.eqn: Any = None
        self.results: list[Type] = []

    def region(self, types: Iterable[Type], body: Callable[..., Iterable[Node]]) -> Graph:
        inner = Importer(self.source, self.effects, self.whole, self.is_definition)
        return inner.finish(body(inner, *[inner.input(type) for type in types]))

    def region_of(self, jaxpr: Any) -> Graph:
        types = [type_of(var.aval) for var in compat.open_jaxpr(jaxpr)[0].invars]
        return self.region(types, lambda inner, *inputs: inner.call(jaxpr, inputs))

    def filled(self, value: Any, type: Type) -> Node:
        return self(ops.broadcast, self.constant(value, type.dtype), shape=type.shape)

    def aligned(self, op: Op, *operands: Node, **attrs: Any) -> Node:
        """An elementwise op on operands that broadcast as NumPy's do."""
        rank = max(x.rank for x in operands)
        operands = tuple(
            x
            if x.rank in (0, rank)
            else self(ops.reshape, x, shape=(1,) * (rank - x.rank) + x.shape)
            for x in operands
        )
        return self(op, *operands, **attrs)

    def call(
        self, jaxpr: Any, arguments: Sequence[Node], lifted: Sequence[Node] = ()
    ) -> list[Node]:
        """Translate a jaxpr in place."""
        jaxpr, consts = compat.open_jaxpr(compat.without_refs(jaxpr))
        weights = lifted or [self._embed(c, var.aval) for c, var in zip(consts, jaxpr.constvars)]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*weights, *arguments], strict=True))

        def read(atom: Any) -> Node:
            return self._embed(atom.val, atom.aval) if compat.is_literal(atom) else values[atom]

        outer = self.source, self.eqn, self.results
        for eqn in jaxpr.eqns:
            self.source = source_of(eqn, outer[0])
            values.update(zip(eqn.outvars, self.apply(eqn, [read(atom) for atom in eqn.invars])))
        self.source, self.eqn, self.results = outer
        return [read(atom) for atom in jaxpr.outvars]

    def _embed(self, value: Any, aval: Any) -> Node:
        if isinstance(value, jax.core.Tracer):
            raise UnsupportedOpError(
                "The function closes over a value that an enclosing JAX transformation is tracing."
                "\n  Pass that value as an argument, or export outside the transformation."
            )
        if isinstance(value, jax.Ref):
            return self.constant(value[...])
        type = type_of(aval)
        if type.dtype == BOOL and aval.dtype != BOOL:
            return self.filled(False, type)
        return self.constant(jax.random.key_data(value) if is_key(aval) else value, type.dtype)

    def apply(self, eqn: Any, inputs: list[Node]) -> list[Node]:
        name, expected = eqn.primitive.name, [type_of(var.aval) for var in eqn.outvars]
        self.eqn, self.results = eqn, expected
        try:
            keys = [var.aval for var in (*eqn.invars, *eqn.outvars) if is_key(var.aval)]
            for key in keys:
                require_threefry(key)
            if keys and name in _RULES and name not in _KEY_AWARE:
                results = _RULES["each word of a key"](self, *inputs, **eqn.params)
            else:
                results = self.translate(inputs)
        except (Refusal, jax.errors.InconclusiveDimensionOperation) as error:
            refusal = error if isinstance(error, Refusal) else undecided_size(name, error)
            if eqn.effects:
                self.effects.append(refusal.at(self.source))
            cause, remedy = refusal.cause, refusal.remedy
            attrs = {"cause": cause, "remedy": remedy, "types": tuple(expected)}
            results = self.make(ops.refused, inputs, attrs)
        results = self.parts(results) if isinstance(results, Node) else results
        return [self._conform(node, type) for node, type in zip(results, expected, strict=True)]

    def _conform(self, node: Node, type: Type) -> Node:
        assert node.dtype == type.dtype, f"{self.eqn} gave {node}"
        # Equal symbolic sizes are not always spelled alike.
        return node if node.shape == type.shape else self(ops.reshape, node, shape=type.shape)

    def translate(self, inputs: Sequence[Node]) -> Node | Sequence[Node]:
        """The current equation, applied to these operands."""
        primitive = self.eqn.primitive
        params = {name: plain(value) for name, value in self.eqn.params.items()}
        if primitive.name in _RULES:
            return _RULES[primitive.name](self, *inputs, **params)
        if primitive.name not in PRIMITIVE_OPS:
            return _RULES["any other primitive"](self, *inputs)
        op = PRIMITIVE_OPS[primitive.name]
        params |= threefry_settings(self.eqn)
        attrs = _wanted(self, op.compute, params) if op.compute is op.definition else {}
        if op.has(Trait.ELEMENTWISE):
            return self.aligned(op, *inputs, **attrs)
        result = self.results if primitive.multiple_results else self.results[0]
        return self.make(op, inputs, attrs, result)


def import_jaxpr(
    jaxpr: Any, *, lift_consts: bool = False, whole: Sequence[str] = (), is_definition: bool = False
) -> Graph:
    """A closed jaxpr as unsimplified IR. With `lift_consts`, its constants are leading inputs."""
    b = Importer(whole=whole, is_definition=is_definition)
    inner = compat.open_jaxpr(jaxpr)[0]
    lifted = [b.input(type_of(var.aval)) for var in inner.constvars] if lift_consts else []
    graph = b.finish(b.call(jaxpr, [b.input(type_of(var.aval)) for var in inner.invars], lifted))
    if b.effects:
        refused = [node for node in graph.walk() if node.op is ops.refused]
        others = [Problem(n.attrs["cause"], n.source, n.attrs["remedy"]) for n in refused]
        raise UnsupportedOpError.listing([*b.effects, *others])
    return graph


def trace_graph(
    function: Callable[..., Any], types: Sequence[Type], *, is_definition: bool = False
) -> Graph:
    jaxpr = jax.make_jaxpr(function)(*(type.abstract() for type in types))
    return import_jaxpr(jaxpr, is_definition=is_definition)


def _trace_definition(
    function: Callable[..., Any], types: tuple[Type, ...], attrs: tuple, _config: Any
) -> Graph:
    with pinned_config(types, dict(attrs)):
        return trace_graph(functools.partial(function, **dict(attrs)), types, is_definition=True)


_cached_definition = functools.lru_cache(maxsize=2048)(_trace_definition)


def expand(
    b: Builder, function: Callable[..., Any], /, *operands: Node, **attrs: Any
) -> list[Node]:
    """Trace `function(*arrays, **attrs)` in place, and give its results."""
    # A region may hold weights, which a cache would keep alive.
    has_region = any(isinstance(value, Graph) for value in attrs.values())
    trace = _trace_definition if has_region else _cached_definition
    types = tuple(x.type for x in operands)
    graph = trace(function, types, tuple(attrs.items()), compat.threefry_partitionable())
    return b.inline(graph, operands)
