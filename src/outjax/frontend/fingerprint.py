"""A digest of all that a jaxpr's import depends on, found in much less time than the import."""

import hashlib
from typing import Any

import jax
import numpy as np

from outjax.frontend import compat, private
from outjax.frontend.importer import Importer, has_rule, is_key, threefry_settings, type_of
from outjax.frontend.sources import source_of
from outjax.ir import CONSTANT, Graph, Op

# What these stand for lies in Python objects, and so they are imported to find out.
_OPAQUE = ("call_hi_primitive", "outjax_op", "pure_callback", "io_callback")
_PLAIN = (int, bool, str, float, type(None))


def _digest(*parts: Any) -> str:
    digest = hashlib.blake2b(digest_size=20)
    for part in parts:
        digest.update(part.encode("utf-8", "backslashreplace") if isinstance(part, str) else part)
    return digest.hexdigest()


class _Fingerprints:
    def __init__(self) -> None:
        self._known: dict[int, tuple[str, Any]] = {}  # each with its object, to keep the id
        self._imported: dict[tuple, str] = {}

    def of(self, value: Any) -> str:
        if type(value) in _PLAIN:
            return repr(value)
        if (known := self._known.get(id(value))) is None:
            known = self._known[id(value)] = self._new(value), value
        return known[0]

    def _new(self, value: Any) -> str:
        if isinstance(value, tuple | list):
            return f"({','.join(map(self.of, value))})"
        if compat.is_jaxpr(value):
            return self._jaxpr(value)
        if isinstance(value, Graph):
            return self._graph(value)
        if isinstance(value, type | Op):
            return repr(value)
        if isinstance(value, jax.Array) or hasattr(value, "__array__"):
            array = np.asarray(jax.random.key_data(value) if is_key(value) else value)
            return _digest(f"{array.dtype}{array.shape}", array.ravel().view(np.uint8))
        if compat.is_literal(value):
            return self.of((value.aval, value.val))
        if isinstance(value, jax.core.ShapedArray):
            return f"{value.dtype}{value.shape}{value.weak_type}"
        # Rules read no functions, such as those for derivatives.
        return "" if callable(value) else repr(value)

    def _jaxpr(self, closed: Any) -> str:
        jaxpr, consts = compat.open_jaxpr(compat.without_refs(closed))
        numbers: dict[int, str] = {}

        def defined(variables: Any) -> str:
            for var in variables:
                numbers[id(var)] = f"%{len(numbers)}"
            return ",".join([self.of(var.aval) for var in variables])

        def read(atoms: Any) -> str:
            return ",".join([numbers.get(id(atom)) or self.of(atom) for atom in atoms])

        lines = [self.of([*consts]), defined([*jaxpr.constvars, *jaxpr.invars])]
        lines += [f"{self._equation(x)} {read(x.invars)} {defined(x.outvars)}" for x in jaxpr.eqns]
        return _digest("\n".join([*lines, read(jaxpr.outvars)]))

    def _equation(self, eqn: Any) -> str:
        name, params = eqn.primitive.name, {**eqn.params, **threefry_settings(eqn)}
        text = name + "".join([f" {key}={self.of(value)}" for key, value in params.items()])
        if name not in _OPAQUE and has_rule(name):
            return text
        # Libraries use their primitives many times over, with the same functions as parameters.
        parts = jax.tree.leaves([*params.values()], lambda x: type(x) not in (tuple, list))
        functions = [id(x) for x in parts if type(x) not in _PLAIN]
        key = (eqn.primitive, text, self.of([x.aval for x in eqn.invars]), *functions)
        if key not in self._imported:
            b = Importer(source_of(eqn))
            inputs = [b.input(type_of(x.aval)) for x in eqn.invars]
            self._imported[key] = self._graph(b.finish(b.apply(eqn, inputs)))
        return self._imported[key]

    def _graph(self, graph: Graph) -> str:
        numbers = {x: n for n, x in enumerate((*graph.inputs, *graph.nodes))}
        lines = [
            f"{x.op.name} {x.types} {[numbers[y] for y in x.inputs]} {x.source} "
            + self.of(x.array if x.op is CONSTANT else [*x.attrs.items()])
            for x in numbers
        ]
        return _digest(*lines, str([numbers[y] for y in graph.outputs]))


def fingerprint(jaxpr: Any) -> str:
    settings = [x for x in private.configuration() if isinstance(x, int | str | float)]
    return _digest(_Fingerprints().of((jaxpr, settings, jax.__version__)))
