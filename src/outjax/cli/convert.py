"""`outjax convert`."""

import argparse
from dataclasses import replace
from typing import Any

import jax

from outjax.cli.console import Console
from outjax.cli.examples import make_examples
from outjax.cli.models import choose_function, inputs_for, model_in
from outjax.cli.specs import Input, parse_inputs, shape_spec
from outjax.cli.writing import calibration_samples, export_options, show_report
from outjax.exporting.program import export
from outjax.files.signature import Signature
from outjax.loading.arguments import build_outputs
from outjax.loading.load import describe, load
from outjax.targets.registry import choose_format


def run(arguments: argparse.Namespace, console: Console) -> None:
    path, given = model_in(arguments.model), parse_inputs(arguments.inputs)
    format = choose_format(arguments.output, arguments.format)
    model = describe(path)
    names = list(model.signatures)
    is_particular = given or arguments.calibration or arguments.function
    if is_particular or len(names) == 1 or not format.target.get().holds_several_functions:
        names = [choose_function(model.signatures, arguments.function)]
    if arguments.x64:
        jax.config.update("jax_enable_x64", True)
    loaded = load(path)
    signatures = [model.signatures[name] for name in names]
    stored = [rule for signature in signatures for rule in signature.constraints]
    constraints = list(dict.fromkeys([*stored, *(arguments.constraint or ())]))
    inputs = {name: inputs_for(model, name, given) for name in names}
    flat = [entry for entries in inputs.values() for entry in entries]
    made = iter(make_examples(flat, dict(arguments.size), constraints, least=2))

    options: dict[str, Any] = {}
    for name, signature in zip(names, signatures):
        examples = [next(made) for _ in inputs[name]]
        own = _function(loaded.signatures[name], signature, inputs[name], examples)
        if arguments.calibration:
            samples = calibration_samples(arguments.calibration, own["input_names"], examples)
            own["calibration"] = [_arguments(signature, sample) for sample in samples]
        for option, value in own.items():
            options[option] = value if len(names) == 1 else {**options.get(option, {}), name: value}
    options |= export_options(arguments)
    report = export(path=arguments.output, constraints=constraints, **options)
    ports = [port for signature in signatures for port in signature.inputs + signature.outputs]
    if narrowed := [p.name for p in ports if jax.dtypes.canonicalize_dtype(p.dtype) != p.dtype]:
        note = f"Narrowed from 64 bits to 32: {', '.join(narrowed)}. Pass --x64 to keep them."
        report = replace(report, notes=[*report.notes, note])
    show_report(report, console)


def _flat(signature: Signature) -> bool:
    """Whether its arguments cannot be rebuilt as pytrees, since some leaves were dropped."""
    return -1 in jax.tree.leaves(signature.input_tree)


def _arguments(signature: Signature, arrays: Any) -> tuple:
    tree = {"tuple": list(range(len(arrays)))} if _flat(signature) else signature.input_tree
    return build_outputs(replace(signature, outputs=signature.inputs, output_tree=tree), arrays)


def _function(loaded: Any, signature: Signature, inputs: list[Input], examples: list) -> dict:
    """The options of `export` that keep one function's names, pytrees and free sizes."""
    names = [port.name for port in signature.inputs]
    args = _arguments(signature, examples)
    specs = [
        shape_spec(entry if port.kind == "array" else replace(entry, shape=entry.shape[:-1]))
        for entry, port in zip(inputs, signature.inputs)
    ]

    def by_name(*arrays: Any) -> Any:
        return loaded(**dict(zip(names, arrays)))

    return {
        "fn": by_name if _flat(signature) else loaded,
        "args": args,
        "shapes": jax.tree.unflatten(jax.tree.structure(args), specs),
        "input_names": names,
        "output_names": [port.name for port in signature.outputs],
    }
