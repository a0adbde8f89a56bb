"""`outjax bench`."""

import argparse

from outjax.cli.console import Console
from outjax.cli.examples import make_examples
from outjax.cli.models import choose_function, inputs_for, model_in
from outjax.cli.specs import parse_inputs
from outjax.cli.timing import time_file
from outjax.errors import RunError
from outjax.files.signature import Port
from outjax.loading.load import describe
from outjax.system.isolation import isolated
from outjax.targets.registry import READABLE


def run(arguments: argparse.Namespace, console: Console) -> None:
    path, threads = model_in(arguments.model), arguments.threads
    model = describe(path)
    name = choose_function(model.signatures, arguments.function)
    inputs = inputs_for(model, name, parse_inputs(arguments.inputs))
    constraints = model.signatures[name].constraints
    examples = make_examples(inputs, dict(arguments.size), constraints, least=1)
    arrays = {str(entry.name): x for entry, x in zip(inputs, examples)}
    runtime = READABLE[model.format].runtime
    try:
        timing = isolated(time_file, path, model.format, name, arrays, threads, arguments.seconds)
    except RunError as error:
        raise RunError(
            f"{runtime} cannot run {path}: {error}\n"
            "  If made-up inputs do not suit it, give .npy examples, or set sizes with --size."
        ) from None

    ports = [Port(name, x.shape, x.dtype.name) for name, x in arrays.items()]
    lines = [
        f"{path} in {runtime}, {threads} thread{'s' * (threads > 1)}",
        *(f"  input    {port}" for port in ports),
        f"  load     {_duration(timing.load)}",
        f"  first    {_duration(timing.first)}",
        f"  median   {_duration(timing.median)} over {timing.calls} calls",
        f"  fastest  {_duration(timing.fastest)}",
        f"  p95      {_duration(timing.p95)}",
    ]
    seconds = {f"{key}_seconds": value for key, value in vars(timing).items() if key != "calls"}
    setting = {"path": str(path), "runtime": runtime, "function": name, "threads": threads}
    data = {**setting, "inputs": [vars(port) for port in ports], "calls": timing.calls, **seconds}
    console.show("\n".join(lines), data)


def _duration(seconds: float) -> str:
    units = ((1, "s"), (1e-3, "ms"), (1e-6, "µs"))
    scale, unit = next((pair for pair in units if seconds >= 0.9995 * pair[0]), units[-1])
    return f"{seconds / scale:.3g} {unit}"
