"""The public way in: `trace`, `Program.save` and `export`."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from outjax.errors import UsageError
from outjax.exporting.check import Checker
from outjax.exporting.consumers import check_in_consumers
from outjax.exporting.lossy import Loss, Lossy
from outjax.exporting.report import Report
from outjax.exporting.state import find_state, to_check, with_state
from outjax.exporting.tracing import Tracer, port_arrays, with_its_gradient
from outjax.files.signature import MAIN
from outjax.files.storage import size_on_disk, staged
from outjax.frontend.mistakes import faults_explained
from outjax.frontend.state import Model
from outjax.ir import Trait, format_graph
from outjax.passes.analysis import assuming_no_nan
from outjax.passes.precision.options import read_options
from outjax.passes.recognise import near_misses
from outjax.passes.unguarding import without_guards
from outjax.targets.protocol import Function, Target
from outjax.targets.registry import choose_format

Traceable = Callable[..., Any] | Mapping[str, Callable[..., Any]]


class Program:
    """A traced function, made by `outjax.trace`. Print it to see its ops."""

    def __init__(self, functions: Sequence[Function], notes: Sequence[str] = ()) -> None:
        self._functions, self._notes = list(functions), list(notes)

    def __repr__(self) -> str:
        return "\n\n".join(
            format_graph(
                function.graph,
                function.title if function.name == MAIN else function.name,
                [port.name for port in function.signature.inputs],
            )
            for function in self._functions
        )

    @faults_explained()
    def save(
        self,
        path: str | os.PathLike[str],
        *,
        format: str | None = None,
        check: bool = True,
        rtol: float | None = None,
        atol: float | None = None,
        with_gradient: bool | None = None,
        precision: str | None = None,
        quantize: str | None = None,
        calibration: Any = None,
        keep_float: str | Sequence[str] | None = None,
        io_dtype: str | None = None,
        max_error: float | None = None,
        assume_valid: bool = False,
        **options: Any,
    ) -> Report:
        """Write the program, run it in its runtime against JAX, and only then put it at `path`.

        docs/quantization.md has the options from `precision` to `max_error`.
        `assume_valid` promises that indices are in range and nothing is NaN, so their guards go.
        Other options belong to the format, such as ONNX's `opset`.
        """
        path = Path(path).expanduser()
        chosen = choose_format(path, format)
        format = chosen.name
        functions = self._functions
        if "with_gradient" in chosen.options:
            options |= {} if with_gradient is None else {"with_gradient": with_gradient}
        elif with_gradient:
            functions = [each for function in functions for each in with_its_gradient(function)]
        if not isinstance(assume_valid, bool | np.bool_):
            raise UsageError(f"assume_valid={assume_valid!r} is neither True nor False.")
        if assume_valid:
            functions = [replace(f, imported=without_guards(f.imported)) for f in functions]
        target = chosen.make_target(options)
        if len(self._functions) > 1 and not target.holds_several_functions:
            raise UsageError(f"The {format} format holds one function. Export each on its own.")
        if functions[0].state_is_internal and (not target.holds_state or with_gradient):
            what = "A gradient" if target.holds_state else f"The {format} format"
            raise UsageError(f'{what} cannot keep state inside the file. Pass state="ports".')
        wanted = read_options(precision, quantize, calibration, keep_float, io_dtype, max_error)
        if wanted.changes_anything and target.backend is None:
            raise UsageError(
                f"The {format} format keeps JAX's dtypes. Only ONNX and TFLite files, C and the web"
                " take precision=, quantize= and io_dtype=."
            )
        check_destination(path, target)
        check, lossy = check or wanted.max_error is not None, None
        if wanted.changes_anything:
            lossy = Lossy(functions, target, wanted, self._samples(calibration), is_measured=check)
            functions = lossy.functions

        def verify(checker: Checker) -> Loss:
            if lossy:
                return lossy.measure(checker)
            return Loss(max(checker.check(case) for f in functions for case in to_check(f)))

        with staged(path.resolve()) as draft, assuming_no_nan(assume_valid):
            written = target.write(functions, draft)
            checker = Checker(target, draft, rtol, atol)
            loss = verify(checker) if check else Loss()
            written.notes += check_in_consumers(checker, verify if check else None)
            size = size_on_disk(draft.parent)
        graphs = written.graphs or [function.graph for function in self._functions]
        nodes = [node for graph in graphs for node in graph.walk() if node.op.has(Trait.HIGH_LEVEL)]
        return Report(
            path=path,
            format=format,
            size=size,
            error=loss.differing if loss.largest is None else loss.largest,
            signatures={function.name: function.stored_signature for function in functions},
            high_level_ops=Counter(node.attrs.get("name", node.op.name) for node in nodes),
            operators=written.operators,
            near_misses=[miss for graph in graphs for miss in near_misses(graph)],
            unused_inputs=[
                port.name
                for function, graph in zip(self._functions, graphs)
                for port, node in zip(function.stored_signature.inputs, graph.inputs)
                if not graph.uses[node]
            ],
            notes=[*self._notes, *(lossy.notes if lossy else ()), *written.notes],
            differing=loss.differing,
            relative_error=loss.relative,
            layer_errors=lossy.worst_layers if lossy else {},
        )

    def _samples(self, calibration: Any) -> dict[str, list[Any]]:
        """For each function, its calibration data as arrays in port order."""

        def flattened(function: Function, samples: Iterable[Any]) -> list[Any]:
            if not isinstance(samples, Iterable) or isinstance(samples, str | os.PathLike):
                raise UsageError("calibration= takes a list of samples of the arguments.")
            arrays = (port_arrays(function, sample, "A calibration sample") for sample in samples)
            return with_state(function, arrays)

        if calibration is None:
            return {}
        if self._functions[0].name == MAIN:
            return {MAIN: flattened(self._functions[0], calibration)}
        by_name = _for_each([f.name for f in self._functions], calibration, "calibration")
        return {f.name: flattened(f, by_name[f.name]) for f in self._functions}


def check_destination(path: Path, target: Target) -> None:
    target.check_neighbours(path)
    if not path.exists():
        return
    if path.is_dir() != target.is_folder:
        found, wanted = ("folder", "file") if path.is_dir() else ("file", "folder")
        raise UsageError(f"{path} is a {found}, and this format is a {wanted}.")
    if path.is_dir() and any(path.iterdir()) and not target.owns(path):
        raise UsageError(
            f"The folder {path} holds files that outjax did not write, so it is left alone.\n"
            "  Choose a new or empty folder."
        )


def _for_each(names: Sequence[str], value: Any, option: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping) or set(value) != set(names):
        raise UsageError(f"With several functions, {option} is a dict with the keys {list(names)}.")
    return value


def trace(
    fn: Traceable,
    args: Any,
    *,
    shapes: Any = None,
    constraints: Sequence[str] = (),
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    keep_unused: bool = True,
    state: str | None = None,
) -> Program:
    """Trace `fn` on example arguments. Arrays that it closes over become weights.

    `shapes` frees sizes, with one entry for each argument, such as `"b, 224, 224, 3"`. For a file
    with several functions, `fn` and `args` are dicts by name, as may be `shapes` and the names.
    `state` is for a model that changes its own variables: "ports" makes them the last inputs and
    outputs, and "internal" keeps them inside the file.
    """
    if state not in (None, "ports", "internal"):
        raise UsageError(f'state={state!r} is neither "ports" nor "internal".')
    constraints = (constraints,) if isinstance(constraints, str) else tuple(constraints)
    options: dict[str, Any] = {
        "shapes": shapes,
        "input_names": input_names,
        "output_names": output_names,
    }
    shared: dict[str, Any] = {"constraints": constraints, "has_state": state is not None}
    if not isinstance(fn, Mapping):
        tracers = {MAIN: Tracer(fn, args, **options, **shared)}
    elif not fn or not all(isinstance(name, str) and name.isidentifier() for name in fn):
        raise UsageError('Several functions are given by name, as in {"encode": f, "decode": g}.')
    else:
        args, tracers = _for_each(list(fn), args, "args"), {}
        for name, function in fn.items():
            own: dict[str, Any] = {
                k: v.get(name) if isinstance(v, Mapping) else v for k, v in options.items()
            }
            tracers[name] = Tracer(function, args[name], **own, **shared)
    model = Model.behind([root for x in tracers.values() for root in x.roots], state is not None)
    variables = find_state(model, list(tracers.values()), state is not None)
    functions = [x.function(name, model, variables, keep_unused) for name, x in tracers.items()]
    if variables and state == "internal":
        functions = [replace(function, state_is_internal=True) for function in functions]
    nothing = (
        "No variable of the model changes, so the file has no state. A function that returns its"
        " new state must close over the old one, and return the new one last."
    )
    return Program(functions, [nothing] if state and not variables else [])


def export(
    fn: Traceable,
    args: Any,
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    shapes: Any = None,
    check: bool = True,
    constraints: Sequence[str] = (),
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    keep_unused: bool = True,
    state: str | None = None,
    **options: Any,
) -> Report:
    """Write `fn` to a file that gives JAX's answers: `trace` and then `Program.save`."""
    choose_format(Path(path), format)  # before the work of tracing
    program = trace(
        fn,
        args,
        shapes=shapes,
        constraints=constraints,
        input_names=input_names,
        output_names=output_names,
        keep_unused=keep_unused,
        state=state,
    )
    return program.save(path, format=format, check=check, **options)
