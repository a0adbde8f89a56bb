"""Keeping state inside the file, as resource variables that its functions share."""

from collections.abc import Sequence
from dataclasses import replace

from outjax.files.signature import StateVariable
from outjax.ir import Data, Type
from outjax.targets.tflite.model import RESOURCE, Operator, Subgraph, Tensor


def _handle(variable: StateVariable) -> Operator:
    options = {"container": "", "shared_name": variable.port.name}
    operator = Operator("VAR_HANDLE", (), (), options, None)
    operator.outputs = [Tensor(Type((), RESOURCE), producer=operator)]
    return operator


def _assignment(handle: Operator, value: Tensor) -> Operator:
    return Operator("ASSIGN_VARIABLE", [*handle.outputs, value], (), {}, None)


def _initialiser(state: Sequence[StateVariable]) -> Subgraph:
    operators = []
    for variable in state:
        handle, value = _handle(variable), variable.initial_value()
        operators += [handle, _assignment(handle, Tensor(Type.of(value), Data(value)))]
    return Subgraph("initialise", (), (), operators)


def _is_copy(new: Tensor, old: Tensor) -> bool:
    return bool(new.producer and new.producer.name == "RESHAPE" and new.producer.inputs[0] is old)


def _with_variables(entry: Subgraph, state: Sequence[StateVariable], first: Subgraph) -> Subgraph:
    count = len(state)
    before = [Operator("CALL_ONCE", (), (), {"init_subgraph_index": first}, None)]
    body, after = list(entry.operators), []
    for variable, old, new in zip(state, entry.inputs[-count:], entry.outputs[-count:]):
        handle = _handle(variable)
        old.producer = Operator("READ_VARIABLE", handle.outputs, [old], {}, None)
        before += [handle, old.producer]
        if _is_copy(new, old):
            body.remove(new.producer)  # type: ignore[arg-type]
        else:
            after.append(_assignment(handle, new))
    inputs, outputs = entry.inputs[:-count], entry.outputs[:-count]
    return replace(entry, inputs=inputs, outputs=outputs, operators=[*before, *body, *after])


def with_state_inside(
    entries: Sequence[Subgraph], state: Sequence[StateVariable]
) -> list[Subgraph]:
    """Takes entry points whose last ports are the state. LiteRT runs one initialiser once."""
    initialiser = _initialiser(state)
    return [_with_variables(entry, state, initialiser) for entry in entries]
