"""A scan in the portable profile. It is never a Loop, which tract lacks."""

import functools

import numpy as np

from outjax.ir import Node, Type
from outjax.ir.sizes import is_static
from outjax.ir.types import BOOL, F32
from outjax.passes.matching import constant_of
from outjax.passes.simplify.control import Loop
from outjax.targets.onnx.writer import Writer


def _copy(out: Writer, x: str, type: Type) -> str:
    """OpenVINO drops an Identity, and would then overwrite what a carry still has to read."""
    return out("And" if type.dtype == BOOL else "Max", x, x)


def _true_after(out: Writer, x: str) -> str:
    """True, but not for an optimiser, which has to keep `x`."""
    total = out("ReduceSum", out.cast(x, F32), keepdims=0)
    is_number = out("Equal", total, total)
    return out("Or", is_number, out("Not", is_number))


def emit_scan(out: Writer, node: Node) -> list[str]:
    loop, inner = Loop.of(node), out.nested()
    carried, last = len(loop.carries), len(loop.carries) + len(loop.sequences)
    names = [inner.fresh("step", x.type) for x in loop.body.inputs]
    results, types = inner.emit(loop.body, names), [y.type for y in loop.body.outputs]
    # Invariants are state, since OpenVINO sees no outer value.
    kept = {name: (out.value(x), x.type) for name, x in zip(names[last:], loop.invariants)}
    for n, y in enumerate(loop.body.outputs):
        if is_static(y.shape) and (value := constant_of(y)) is not None:
            results[n] = inner.fresh("step", y.type)  # tract takes no constant as a result
            kept[results[n]] = out.constant(np.broadcast_to(value, y.shape)), y.type
        if n >= carried:  # tract adds the steps' axis to an output for its other readers too
            results[n] = inner("Identity", results[n])
        elif results[n] in (*names, *kept):
            results[n] = _copy(inner, results[n], y.type)
    items, sequences = names[carried:last], [*map(out.value, loop.sequences)]
    passed = [*kept]
    if not sequences:  # OpenVINO counts the steps only by a sequence that the body reads
        zero, number = out.constant([0], F32), Type((1,), F32)
        total, item = inner.fresh("step", number), inner.fresh("step", number)
        items, sequences = [item], [out("Expand", zero, out.ints([loop.length, 1]))]
        kept[total] = zero, number
        passed.append(inner("Add", total, item))
    # OpenVINO writes a step's items before it copies the last step's carries, which may by then
    # lie in an item's memory. That of an item which is also a result is not reused.
    echoes = {inner("Identity", x): out.shared.types[x] for x in items if carried}
    body = inner.finish(
        [*kept, *names[:carried], *items],
        [*passed, *results, *echoes],
        [*(type for _, type in kept.values()), *types, *echoes.values()],
    )
    operands: list[Node | str] = [*(value for value, _ in kept.values()), *loop.carries, *sequences]
    outputs = out.several(
        "Scan", len(body.outputs), *operands, body=body, num_scan_inputs=len(sequences)
    )[len(kept) :]
    if not echoes:
        return outputs
    flags = [_true_after(out, echo) for echo in outputs[len(types) :]]
    true = functools.reduce(functools.partial(out, "And"), flags)
    return [
        out("And", y, true) if type.dtype == BOOL else out("Where", true, y, y)
        for y, type in zip(outputs, types)
    ]
