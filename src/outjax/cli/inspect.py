"""`outjax inspect`."""

import argparse
from collections.abc import Iterable
from dataclasses import asdict

from outjax.cli.console import Console
from outjax.cli.models import model_in
from outjax.exporting.report import format_size
from outjax.loading.load import describe

_MOST_WEIGHTS = 5


def run(arguments: argparse.Namespace, console: Console) -> None:
    path = model_in(arguments.model)
    model = describe(path)
    files = path.rglob("*") if path.is_dir() else [path]
    size = sum(file.stat().st_size for file in files if file.is_file())
    weights = dict(sorted(model.weights.items(), key=lambda item: -item[1]))
    weight_bytes = sum(weights.values())

    origin = ", exported by outjax" if model.exported_by_outjax else ""
    lines = [f"{path}: {model.format}, {format_size(size)}{origin}"]
    for name, signature in model.signatures.items():
        lines += ["", f"Function {name}"]
        lines += [f"  input   {port}" for port in signature.inputs]
        lines += [f"  output  {port}" for port in signature.outputs]
        lines += [f"  where   {constraint}" for constraint in signature.constraints]
    lines += ["", f"Operators: {model.operators.total()}"]
    lines += _columns((str(count), name) for name, count in model.operators.most_common())
    lines += ["", f"Stored tensors: {len(weights)}, {format_size(weight_bytes)}"]
    lines += _columns((format_size(weights[name]), name) for name in [*weights][:_MOST_WEIGHTS])
    if len(weights) > _MOST_WEIGHTS:
        lines.append(f"  and {len(weights) - _MOST_WEIGHTS} more")

    console.show(
        "\n".join(lines),
        {
            "path": str(path),
            "format": model.format,
            "bytes": size,
            "exported_by_outjax": model.exported_by_outjax,
            "functions": {
                name: {key: asdict(signature)[key] for key in ("inputs", "outputs", "constraints")}
                for name, signature in model.signatures.items()
            },
            "operators": dict(model.operators.most_common()),
            "weight_bytes": weight_bytes,
            "weights": weights,
        },
    )


def _columns(rows: Iterable[tuple[str, str]]) -> list[str]:
    return [f"  {amount:>9}  {name}" for amount, name in rows]
