"""`outjax convert`."""

import argparse
import operator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from outjax.cli.console import Console
from outjax.cli.examples import make_examples, plausible, varied
from outjax.cli.free_sizes import FreeSizes
from outjax.cli.models import choose_function, inputs_for, model_in
from outjax.cli.specs import Input, parse_inputs, shape_spec
from outjax.cli.writing import calibration_samples, export_options, show_report
from outjax.errors import MismatchError, RunError, UnsupportedOpError
from outjax.exporting.conversion import (
    Original,
    is_compared,
    keeping_state,
    save_conversion,
    target_for,
    with_integer_products,
)
from outjax.exporting.program import trace
from outjax.exporting.report import Report
from outjax.files.description import ANY_TYPE, Description
from outjax.files.signature import Signature
from outjax.loading.arguments import build_outputs
from outjax.loading.function import LoadedFunction
from outjax.loading.load import describe, load
from outjax.loading.quantised import KERNELS, Kernels
from outjax.targets.registry import choose_format

_OF_TRACING = ("input_names", "output_names", "keep_unused")


def run(arguments: argparse.Namespace, console: Console) -> None:
    path, options = model_in(arguments.model), export_options(arguments)
    target = target_for(arguments.output, options)
    stored = describe(path)
    if arguments.x64:
        jax.config.update("jax_enable_x64", True)
    loaded = load(path)
    is_quantised = loaded._is_quantised or stored.has_grids
    if is_quantised and is_compared(options) and target.backend:
        token = KERNELS.set(Kernels(target.backend.arithmetic, stored.has_grids))
        try:
            return show_report(_convert(arguments, stored, loaded, True), console)
        except (MismatchError, RunError, UnsupportedOpError):
            loaded = load(path)  # and spell its rounding out, which is slower but exact
        finally:
            KERNELS.reset(token)
    return show_report(_convert(arguments, stored, loaded, is_quantised), console)


def _convert(
    arguments: argparse.Namespace, stored: Description, whole: LoadedFunction, is_quantised: bool
) -> Report:
    path, given = model_in(arguments.model), parse_inputs(arguments.inputs)
    target = choose_format(arguments.output, arguments.format).target.get()
    names = list(stored.signatures)
    is_particular = given or arguments.calibration or arguments.function
    if is_particular or len(names) == 1 or not target.holds_several_functions:
        names = [choose_function(stored.signatures, arguments.function)]
    loaded = whole.signatures
    names = [name for name in names if name in loaded] or [choose_function(loaded, names[0])]
    signatures = {name: loaded[name]._entries[name].signature for name in names}
    model = replace(stored, signatures=signatures)
    free = FreeSizes(model, {name: inputs_for(model, name, given) for name in names}, arguments)
    with free.surveyed({name: _by_port(loaded[name], signatures[name]) for name in names}):
        examples = _examples(free, model)
        tracing: dict[str, Any] = {}
        options = export_options(arguments)
        for name, signature in signatures.items():
            own = _function(loaded[name], signature, free.inputs[name], examples[name])
            if arguments.calibration:
                samples = calibration_samples(
                    arguments.calibration, own["input_names"], examples[name]
                )
                options["calibration"] = [_arguments(signature, sample) for sample in samples]
            for option, value in own.items():
                tracing[option] = (
                    value if len(names) == 1 else {**tracing.get(option, {}), name: value}
                )
        tracing |= {option: options.pop(option) for option in _OF_TRACING if option in options}
        program = trace(constraints=free.constraints, **tracing)
        if KERNELS.get() and not stored.has_grids:
            program = with_integer_products(program)
        is_internal = target.holds_state and not arguments.with_gradient
        is_internal &= not any(
            x.state and not x.state_is_internal for x in stored.signatures.values()
        )
        if state := options.pop("state", None):
            is_internal = state == "internal"
        program = keeping_state(program, list(signatures.values()), is_internal)
        originals = [
            _original(
                path,
                stored,
                name,
                free.inputs[name],
                examples[name],
                signatures[name],
                is_quantised,
            )
            for name in names
        ]
        report = save_conversion(program, originals, arguments.output, **options)
    notes = [*report.notes, *free.notes, *_narrowing(model)]
    return replace(report, notes=notes)


def _examples(free: FreeSizes, model: Description) -> dict[str, list[np.ndarray]]:
    flat = [entry for entries in free.inputs.values() for entry in entries]
    made = iter(make_examples(flat, free.chosen, free.constraints, least=2))
    examples = {}
    for name, entries in free.inputs.items():
        initial = {x.port.name: x.initial_value() for x in model.signatures[name].state}
        examples[name] = [
            x if entry.example is not None else initial.get(str(entry.name), plausible(entry, x))
            for entry, x in zip(entries, made)
        ]
    return examples


def _original(
    path: Path,
    stored: Description,
    name: str,
    inputs: list[Input],
    examples: list[np.ndarray],
    signature: Signature,
    is_quantised: bool,
) -> Original:
    shapes = [entry.shape for entry in inputs]
    draws = (
        not stored.exported_by_outjax
        and stored.format != "stablehlo"
        and any(port.kind == "key" for port in signature.inputs)
    )
    better = list(map(varied, inputs, examples))
    candidates = [examples] if all(map(operator.is_, better, examples)) else [better, examples]
    return Original(path, stored.format, name, signature, shapes, candidates, is_quantised, draws)


def _narrowing(model: Description) -> list[str]:
    ports = [port for each in model.signatures.values() for port in each.inputs + each.outputs]
    typed = (port for port in ports if port.dtype != ANY_TYPE)
    names = [port.name for port in typed if jax.dtypes.canonicalize_dtype(port.dtype) != port.dtype]
    note = f"Narrowed from 64 bits to 32: {', '.join(names)}. Pass --x64 to keep them."
    return [note] if names else []


def _flat(signature: Signature) -> bool:
    """Whether its arguments cannot be rebuilt as pytrees, since some leaves were dropped."""
    return -1 in jax.tree.leaves(signature.input_tree)


def _arguments(signature: Signature, arrays: Any) -> tuple:
    tree = {"tuple": list(range(len(arrays)))} if _flat(signature) else signature.input_tree
    return build_outputs(replace(signature, outputs=signature.inputs, output_tree=tree), arrays)


def _by_name(loaded: Any, signature: Signature) -> Any:
    names = [port.name for port in signature.inputs]

    def by_name(*arrays: Any) -> Any:
        return loaded(**dict(zip(names, arrays)))

    return by_name if _flat(signature) else loaded


def _by_port(loaded: Any, signature: Signature) -> Any:
    return lambda *arrays: _by_name(loaded, signature)(*_arguments(signature, arrays))


def _function(loaded: Any, signature: Signature, inputs: list[Input], examples: list) -> dict:
    """The options of `trace` that keep one function's names, pytrees and free sizes."""
    args = _arguments(signature, examples)
    specs = [
        shape_spec(entry if port.kind == "array" else replace(entry, shape=entry.shape[:-1]))
        for entry, port in zip(inputs, signature.inputs)
    ]
    return {
        "fn": _by_name(loaded, signature),
        "args": args,
        "shapes": jax.tree.unflatten(jax.tree.structure(args), specs),
        "input_names": [port.name for port in signature.inputs],
        "output_names": [port.name for port in signature.outputs],
    }
