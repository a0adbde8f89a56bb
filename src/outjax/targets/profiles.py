"""What profiles ask of a file's inputs and outputs."""

from collections.abc import Collection, Sequence

import numpy as np

from outjax.errors import Problem, UnsupportedOpError, UsageError
from outjax.ir.sizes import is_static
from outjax.targets.protocol import Function

_HOMES = {"portable": "ONNX", "gpu": "TFLite", "micro": "TFLite"}


def read_profile(profile: object, format: str) -> str | None:
    own = [name for name, home in _HOMES.items() if home == format]
    name = profile.strip().lower() if isinstance(profile, str) else None
    if profile is None or name in own:
        return name
    elsewhere = f" That one is for {_HOMES[name]}." if name in _HOMES else ""
    raise UsageError(
        f"{format} has no profile={profile!r}: use {' or '.join(map(repr, own))}.{elsewhere}"
    )


def refuse_free_sizes(functions: Sequence[Function], consumer: str) -> None:
    for function in functions:
        for port, x in zip(function.signature.inputs, function.imported.inputs):
            if not is_static(x.shape):
                raise UsageError(
                    f"{consumer} needs fixed sizes, and {port} has a free one. Leave out shapes=."
                )


def refuse_empty_outputs(functions: Sequence[Function], consumer: str) -> None:
    for function in functions:
        for port, y in zip(function.signature.outputs, function.graph.outputs):
            if 0 in y.shape:
                cause = f"{port} has no elements, and {consumer} cannot load such an output."
                raise UnsupportedOpError(str(Problem(cause, y.source, "Leave it out.")))


def refuse_other_ports(
    functions: Sequence[Function], dtypes: Collection[np.dtype], consumer: str
) -> None:
    problems = []
    for function in functions:
        graph, signature = function.graph, function.signature
        for port, x in zip(
            (*signature.inputs, *signature.outputs), (*graph.inputs, *graph.outputs)
        ):
            if x.dtype in dtypes or port.scale:  # the codes of floats
                continue
            remedy = f"It takes {', '.join(dtype.name for dtype in dtypes)}."
            if x.dtype == np.uint32 and x.shape[-1:] == (2,):
                remedy += " For a key, take an int32 seed and call jax.random.key on it."
            if x.dtype == np.float16:
                remedy += ' Pass io_dtype="float32".'
            source = next((y.source for y in (x, *graph.readers[x]) if y.source), None)
            cause = f"{port} cannot be an input or output in {consumer}."
            problems.append(Problem(cause, source, remedy))
    if problems:
        raise UnsupportedOpError.listing(problems)
