"""The JAX function that a model file becomes, whatever its format."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from outjax.errors import OutjaxError, Refusal, UnsupportedOpError, UsageError
from outjax.files.signature import MAIN, Signature
from outjax.ir.sizes import is_static
from outjax.loading import arguments
from outjax.loading.counts import NeedsCount
from outjax.loading.gradients import with_stored_vjp
from outjax.loading.padded import with_counts_padded
from outjax.loading.quantised import Packed, unpacked
from outjax.loading.values import (
    NeedsValue,
    Value,
    blaming,
    canonical,
    fits,
    is_known,
    to_jax,
)

# Maps the weights, by name, and an array for each input port to one for each output port.
Interpreter: TypeAlias = Callable[[Mapping[str, Value], Sequence[Value]], Sequence[Value]]


@dataclass(frozen=True)
class Entry:
    """One function of a file."""

    signature: Signature  # from the metadata, or else from `files.foreign_signature`
    run: Interpreter
    gradient: Interpreter | None = None  # as `Signature.gradient` describes it
    exported_by_outjax: bool = False  # so its free sizes are in JAX's spelling
    # For a call that passes the state of a fused recurrent layer, which otherwise starts at zero.
    with_state: "Entry | None" = None


class _Compiled:
    """An entry, under `jit` unless its shapes depend on values."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self._needs: dict[Any, type] = {}  # by the input shapes for which `jit` failed
        self._jitted = jax.jit(self._trace, static_argnums=2)
        self._padded = jax.jit(self._trace_padded)

    def _run(self, run: Interpreter, weights: Any, inputs: Sequence[Value]) -> list[jax.Array]:
        if self._entry.exported_by_outjax:
            ports = inputs[: len(self._entry.signature.inputs)]
            with blaming("its metadata"):
                arguments.check_free_sizes(self._entry.signature, [x.shape for x in ports])
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return [to_jax(value) for value in run(weights, inputs)]

    def _trace(self, weights: Any, inputs: Sequence[Value], stored_vjp: bool) -> list[jax.Array]:
        if not stored_vjp or self._entry.gradient is None:
            return self._run(self._entry.run, weights, inputs)
        names, weights = list(weights), {name: unpacked(x) for name, x in weights.items()}

        def flat(run: Interpreter) -> Callable[..., list[jax.Array]]:
            return lambda *xs: self._run(run, dict(zip(names, xs)), xs[len(names) :])

        function = with_stored_vjp(flat(self._entry.run), flat(self._entry.gradient))
        return function(list(weights.values()), list(inputs))

    def _trace_padded(self, weights: Any, inputs: Sequence[Value]) -> list[jax.Array]:
        return with_counts_padded(functools.partial(self._run, self._entry.run), weights, inputs)

    def __call__(self, weights: Any, inputs: Sequence[Value], stored_vjp: bool) -> list[jax.Array]:
        narrows = all(fits(x, canonical(x.dtype)) for x in inputs if is_known(x))
        shapes = str([x.shape for x in inputs])
        has_free_sizes = not all(is_static(x.shape) for x in inputs)  # so nothing runs eagerly
        if narrows and shapes not in self._needs:
            try:
                return self._jitted(weights, inputs, stored_vjp)
            except NeedsValue as need:
                if has_free_sizes and not isinstance(need, NeedsCount):
                    raise
                self._needs[shapes] = type(need)
        is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((weights, inputs)))
        beyond_counts = None
        if is_traced and self._needs.get(shapes) is NeedsCount:
            try:
                return self._padded(weights, inputs)
            except NeedsValue as need:
                if has_free_sizes:
                    raise
                beyond_counts = need if need.operator else None
        concrete = [x if isinstance(x, jax.core.Tracer) else np.asarray(x) for x in inputs]
        try:
            with jax.ensure_compile_time_eval():
                return self._run(self._entry.run, weights, concrete)
        except NeedsCount as need:
            raise beyond_counts or need from None


class LoadedFunction:
    """A model file as a JAX function.

    Call it with the file's inputs, by position or by name. `weights=` takes a replacement for
    `self.weights`, and `self.signatures` holds each function of a file that has several. A file
    with state takes it after its inputs, starting from `self.initial_state`, and gives
    `(result, next_state)`.
    """

    def __init__(
        self,
        path: Path,
        entries: Mapping[str, Entry],
        weights: Mapping[str, Value],
        untrained: Collection[str] = (),  # weights that are not listed, but can be replaced
    ) -> None:
        self._path, self._entries, self._untrained = path, entries, untrained
        with self._naming_the_file(), jax.ensure_compile_time_eval():
            self._weights = jax.tree.map(to_jax, dict(weights))
        self._default = next(iter(entries.values())) if len(entries) == 1 else entries.get(MAIN)
        self.__name__ = path.stem
        if self._default is not None:
            self._compiled = _Compiled(self._default)
            self.__signature__ = _python_signature(self._default.signature)

    @property
    def weights(self) -> dict[str, jax.Array]:
        """The file's trained tensors, by name. Quantised ones are given as floats."""
        with jax.ensure_compile_time_eval():
            return {k: unpacked(x) for k, x in self._weights.items() if k not in self._untrained}

    @property
    def initial_state(self) -> dict[str, jax.Array]:
        """What the file's variables hold before the first call, by name."""
        entries = (entry.with_state or entry for entry in self._entries.values())
        state = (variable for entry in entries for variable in entry.signature.state)
        with jax.ensure_compile_time_eval():
            return {v.port.name: arguments.from_port(v.initial_value(), v.port) for v in state}

    @property
    def _is_quantised(self) -> bool:
        return any(isinstance(x, Packed) and x.scale is not None for x in self._weights.values())

    @functools.cached_property
    def signatures(self) -> dict[str, "LoadedFunction"]:
        """The file's functions, by name. They share the weights."""
        return {
            name: LoadedFunction(self._path, {name: entry}, self._weights, self._untrained)
            for name, entry in self._entries.items()
        }

    @functools.cached_property
    def _with_state(self) -> "LoadedFunction":
        assert self._default and self._default.with_state
        other = copy.copy(self)
        other._default = self._default.with_state
        other._compiled = _Compiled(other._default)
        return other

    def __call__(self, /, *args: Any, weights: Any = None, **named: Any) -> Any:
        if self._default is None:
            raise UsageError(
                f"{self._path.name} holds several functions. Call one of them:"
                f" {', '.join(f'.signatures[{name!r}]' for name in self._entries)}."
            )
        signature = self._default.signature
        if self._default.with_state and len(args) + len(named) > len(signature.inputs):
            return self._with_state(*args, weights=weights, **named)
        if weights is not None and not isinstance(weights, Mapping):
            # It is meant for an input that has this name.
            named, weights = {**named, "weights": weights}, None
        with self._naming_the_file():
            inputs = arguments.flatten_inputs(signature, args, named)
            # A stored VJP may have folded the stored weights, so it serves only those.
            chosen = self._weights if weights is None else self._replaced(weights)
            outputs = self._compiled(chosen, inputs, weights is None)
            with blaming("its signature"):
                return arguments.build_outputs(signature, outputs)

    def __repr__(self) -> str:
        functions = "; ".join(
            f"{name}({', '.join(map(str, entry.signature.inputs))})"
            f" -> {', '.join(map(str, entry.signature.outputs))}"
            for name, entry in self._entries.items()
        )
        return f"<{self._path.name}: {functions}>"

    def _replaced(self, weights: Mapping[str, Any]) -> dict[str, jax.Array]:
        replaced = dict(self._weights)
        for name, value in weights.items():
            if name not in replaced:
                raise UsageError(f"There is no weight named {name!r}.")
            stored = replaced[name]
            if jnp.shape(value) != stored.shape:
                raise UsageError(
                    f"The weight {name!r} has the shape {stored.shape}, not {jnp.shape(value)}."
                )
            replaced[name] = jnp.asarray(value, canonical(stored.dtype))
        return replaced

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            subject = getattr(refusal, "operator", "") or "it"
            raise UnsupportedOpError(f"{self._path.name}: {subject} {refusal.at(None)}") from None
        except OutjaxError as error:
            raise type(error)(f"{self._path.name}: {error}") from error.__cause__


def _python_signature(signature: Signature) -> inspect.Signature | None:
    """Parameters named after the ports, so that another export keeps those names."""
    trees = signature.input_tree["tuple"]
    if trees != list(range(len(signature.inputs))):
        return None
    names = [port.name for port in signature.inputs]
    if not all(map(arguments.is_name, names)) or len({*names, "weights"}) <= len(names):
        return None
    Parameter = inspect.Parameter
    positional = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    return inspect.Signature(
        [*positional, Parameter("weights", Parameter.KEYWORD_ONLY, default=None)]
    )
