"""The free sizes of a model that is being converted: their bounds, or a command that fixes them."""

import argparse
import contextlib
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax

from outjax.cli.examples import known_sizes
from outjax.cli.specs import Input, file_of
from outjax.errors import OutjaxError, RunError, TraceError, UnsupportedOpError
from outjax.files.description import Description, LoadError
from outjax.ir import sizes
from outjax.loading.bounds import NeedsFixedSizes, Survey
from outjax.loading.domain import Domain

_SUGGESTED = 256  # for an axis that must be fixed, unless it is the first


class FreeSizes:
    def __init__(
        self, model: Description, inputs: Mapping[str, list[Input]], arguments: argparse.Namespace
    ) -> None:
        self._model, self._given, self._arguments = model, inputs, arguments
        stored = [rule for each in model.signatures.values() for rule in each.constraints]
        self.inputs = dict(inputs)
        self.constraints = list(dict.fromkeys([*stored, *(arguments.constraint or ())]))
        self.chosen = dict(arguments.size)
        self.notes: list[str] = []
        self._entries = [entry for entries in inputs.values() for entry in entries]
        self._domain = self._new_domain()

    def _new_domain(self) -> Domain:
        known = known_sizes(self._entries, self.chosen, self.constraints)
        return Domain([entry.shape for entry in self._entries], self.constraints, known)

    @contextlib.contextmanager
    def surveyed(self, functions: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
        """Infer the bounds. Inside, an error that is about free sizes says how to fix them."""
        survey = Survey(self._domain)
        if not self._model.exported_by_outjax:
            self._infer(survey, functions)
        try:
            with survey.holding():
                yield
        except (RunError, TraceError, UnsupportedOpError) as error:
            if not self._domain.names or not any(
                x in str(error) for x in ("free size", "symbolic")
            ):
                raise
            self._fix(self._domain.names)
            raise self._with_command(error) from None

    def _infer(self, survey: Survey, functions: Mapping[str, Callable[..., Any]]) -> None:
        def call_all(*arrays: Any) -> list[Any]:
            rest = iter(arrays)
            return [functions[name](*(next(rest) for _ in xs)) for name, xs in self._given.items()]

        dtypes = [jax.dtypes.canonicalize_dtype(entry.dtype) for entry in self._entries]
        before, untouched, cause = str(self._domain), self._new_domain(), None
        while True:
            try:
                survey.infer(call_all, dtypes)
                break
            except NeedsFixedSizes as need:
                cause = cause or need.__cause__
                self._fix(need.names, need.point)
            except LoadError as error:
                if str(self._domain) == before:
                    raise
                self._domain = untouched
                self._fix(untouched.names)
                raise self._with_command(error) from None
        if isinstance(cause, OutjaxError):
            # If it fails at fixed sizes too, no command would help.
            jax.eval_shape(call_all, *map(jax.ShapeDtypeStruct, self._at_usual_sizes(), dtypes))
            raise self._with_command(cause) from None
        if str(self._domain) != before:
            self._adopt(survey)
        if self._domain.allows(example := self._domain.example()):
            self.chosen = example

    def _adopt(self, survey: Survey) -> None:
        domain, changed = self._domain, []
        shapes = iter(self._shapes())
        for name, entries in self._given.items():
            self.inputs[name] = [replace(entry, shape=next(shapes)) for entry in entries]
            changed += [new for old, new in zip(entries, self.inputs[name]) if old != new]
        found = [rule for rule in domain.constraints if rule not in self.constraints]
        found = [rule for rule in found if "==" not in rule]  # those follow from the rest
        bounds = [f"{x.name}[{', '.join(map(str, x.shape))}]" for x in changed] + found
        self.notes += [f"The model bounds its free sizes: {', '.join(bounds)}."] * bool(bounds)
        if failing := [label for label, fails in survey.failing.items() if fails]:
            self.notes.append(f"At these sizes {failing[0]} cannot run, so its branch gives NaN.")
        self.constraints, self.chosen = domain.constraints, domain.known

    def _shapes(self) -> list[tuple[int | str, ...]]:
        return [tuple(n if isinstance(n, int) else str(n) for n in s) for s in self._domain.shapes]

    def _at_usual_sizes(self) -> list[tuple[int, ...]]:
        point = self._domain.near(1)
        return [sizes.substitute(shape, point) for shape in self._domain.shapes]

    def _fix(self, names: Sequence[str], point: Mapping[str, int] | None = None) -> None:
        domain = self._domain
        values = {**domain.near(_SUGGESTED), **(point or {})}
        values |= {name: domain.near(1)[name] for name in domain.batches}
        others = [name for name in names if name not in domain.batches]
        for name in others if point and others else names:
            domain.substitute(name, values[name])

    def _with_command(self, error: OutjaxError) -> OutjaxError:
        arguments, shapes = self._arguments, iter(self._shapes())
        words = _without(arguments.words, arguments.inputs)
        (name, entries), *others = self._given.items()
        for entry, shape in zip(entries, shapes):
            sizes = f"[{','.join(map(str, shape)).replace(' ', '')}]"
            words.append(
                entry.text
                if not shape and entry.example is not None
                else file_of(entry, entry.dtype) + sizes
            )
        words += ["--function", name] * bool(others)
        cause = str(error).partition("\n")[0]
        return UnsupportedOpError(
            f"{cause}\n  Some sizes must be fixed. Put yours in this command:\n"
            f"  {shlex.join(['outjax', *words])}"
        )


def _without(words: Sequence[str], inputs: Sequence[str]) -> list[str]:
    """A command line without its inputs and what it says of their free sizes."""
    kept, rest, left = [], iter(words), list(inputs)
    for word in rest:
        if word in ("--size", "--constraint"):
            next(rest, None)
        elif left[:1] == [word]:
            left.pop(0)
        elif not word.startswith(("--size=", "--constraint=")):
            kept.append(word)
    return kept
