"""A file's variables as further inputs and outputs, threaded through its subgraphs.

The threaded subgraphs are added to the model, and hold none of the operators on variables.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from outjax.errors import UnsupportedOpError
from outjax.files.description import LoadError, check_nesting
from outjax.files.signature import Port, Signature, StateVariable
from outjax.frontend.boundary import choose_names
from outjax.loading.graphs import Graph
from outjax.targets.tflite.loader.quantised import grid_of
from outjax.targets.tflite.loader.reading import (
    EntryPoint,
    File,
    dtype_of_code,
    items,
    schema,
    text,
)

OPERATORS = ("CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE")
_CALLS = {
    "IF": ("thenSubgraphIndex", "elseSubgraphIndex"),
    "WHILE": ("bodySubgraphIndex", "condSubgraphIndex"),
    "STABLEHLO_COMPOSITE": ("decompositionSubgraphIndex",),
}
_LSTM_STATE = slice(18, 20)  # among the fused operator's inputs

Name = tuple[str, str]  # a container, and a name within it


@dataclass
class _Threader:
    """Rewrites subgraphs to take `state` after their inputs and give it after their outputs."""

    file: File
    state: Sequence[Name]
    tensors: dict[Name, Any] = field(default_factory=dict)  # one of each variable's type
    constants: Mapping[Name, Any] = field(default_factory=dict)  # those that never change
    assigned: dict[Name, Any] = field(default_factory=dict)  # with the last value
    initialisers: list[int] = field(default_factory=list)
    _done: dict[tuple, int] = field(default_factory=dict)

    def thread(
        self, index: int, handles: tuple = (), depth: int = 0, gives_state: bool = True
    ) -> int:
        """`handles` has the variable, or None, that each of the subgraph's inputs stands for."""
        check_nesting(depth)
        if (key := (index, handles, gives_state)) not in self._done:
            subgraphs = self.file.model.subgraphs
            subgraphs.append(_Body(self, subgraphs[index], handles, depth).threaded(gives_state))
            self._done[key] = len(subgraphs) - 1
        return self._done[key]

    def note(self, name: Name, tensor: Any) -> None:
        known = self.tensors.setdefault(name, tensor)
        if (known.type, _scaling(known)) != (tensor.type, _scaling(tensor)):
            raise UnsupportedOpError(f"it reads the variable {name[1]!r} as another type")


def _scaling(tensor: Any) -> Any:
    quantisation = tensor.quantization
    return grid_of(tensor) and (items(quantisation.scale), items(quantisation.zeroPoint))


def _unstored(tensor: Any) -> Any:
    fresh = copy.copy(tensor or schema.TensorT())
    fresh.buffer, fresh.isVariable = 0, False
    return fresh


class _Body:
    def __init__(self, threader: _Threader, subgraph: Any, handles: tuple, depth: int) -> None:
        self._threader, self._old, self._depth = threader, subgraph, depth
        self._tensors = list(items(subgraph.tensors))
        self._handles = {x: name for x, name in zip(items(subgraph.inputs), handles) if name}
        self._aliases: dict[int, int] = {}
        self._operators: list[Any] = []
        self._current = dict(zip(threader.state, self._fresh_state()))

    def threaded(self, gives_state: bool) -> Any:
        new, first = copy.copy(self._old), list(self._current.values())
        new.inputs = [*self._arrays(self._old.inputs), *first]
        for operator in items(self._old.operators):
            self._add(operator)
        last = [self._current[name] for name in self._threader.state]
        if not gives_state and last != first:
            raise UnsupportedOpError("the condition of one of its loops changes a variable")
        new.outputs = [*self._arrays(self._old.outputs), *last * gives_state]
        new.tensors, new.operators = self._tensors, self._operators
        return new

    def _new(self, tensor: Any) -> int:
        self._tensors.append(tensor)
        return len(self._tensors) - 1

    def _fresh_state(self) -> list[int]:
        return [self._new(_unstored(self._threader.tensors.get(x))) for x in self._threader.state]

    def _arrays(self, indices: Any) -> list[int]:
        kept = (x for x in items(indices) if x < 0 or not self._is_handle(x))
        return [self._aliases.get(x, x) for x in kept]

    def _is_handle(self, index: int) -> bool:
        return index in self._handles or self._tensors[index].type == schema.TensorType.RESOURCE

    def _variable(self, handle: int) -> Name:
        if handle not in self._handles:
            raise UnsupportedOpError("it chooses a variable as it runs")
        return self._handles[handle]

    def _add(self, operator: Any) -> None:
        threader, options = self._threader, operator.builtinOptions
        inputs, outputs = items(operator.inputs), items(operator.outputs)
        match threader.file.operator_name(operator):
            case "CALL_ONCE":
                threader.initialisers.append(options.initSubgraphIndex)
            case "VAR_HANDLE":
                self._handles[outputs[0]] = text(options.container), text(options.sharedName)
            case "READ_VARIABLE":
                threader.note(name := self._variable(inputs[0]), self._tensors[outputs[0]])
                if name not in self._current:
                    self._current[name] = self._new(threader.constants.get(name))
                self._aliases[outputs[0]] = self._current[name]
            case "ASSIGN_VARIABLE":
                threader.note(name := self._variable(inputs[0]), self._tensors[inputs[1]])
                threader.assigned[name] = self._tensors[inputs[1]]
                [self._current[name]] = self._arrays(inputs[1:])
            case kind if kind in _CALLS:
                self._operators.append(self._call(kind, copy.copy(operator)))
            case _:
                self._operators.append(copy.copy(operator))
                self._operators[-1].inputs = [self._aliases.get(x, x) for x in inputs]

    def _call(self, kind: str, call: Any) -> Any:
        operands = items(call.inputs)[kind == "IF" :]
        handles = tuple(self._handles.get(x) for x in operands)
        if kind == "WHILE":
            self._handles |= {y: name for y, name in zip(items(call.outputs), handles) if name}
        table = "builtinOptions" if call.builtinOptions else "builtinOptions2"
        setattr(call, table, options := copy.copy(getattr(call, table)))
        for option in _CALLS[kind]:
            callee, gives_state = getattr(options, option), option != "condSubgraphIndex"
            inner = self._threader.thread(callee, handles, self._depth + 1, gives_state)
            setattr(options, option, inner)
        state, after = self._threader.state, self._fresh_state()
        call.inputs = [*self._arrays(call.inputs), *(self._current[name] for name in state)]
        call.outputs = [*self._arrays(call.outputs), *after]
        self._current |= zip(state, after)
        return call


def _with_state(signature: Signature, initial: Sequence[tuple[str, np.ndarray]]) -> Signature:
    taken = [port.name for port in (*signature.inputs, *signature.outputs)]
    names = choose_names([name or "state" for name, _ in initial], None, "state", taken)
    state = tuple(
        StateVariable.of(Port(name, x.shape, x.dtype.name), f"next_{name}", x)
        for name, (_, x) in zip(names, initial)
    )
    return replace(signature, state=state, state_is_internal=True).with_state_as_ports()


def _zeros(tensor: Any) -> np.ndarray:
    return np.broadcast_to(np.zeros((), dtype_of_code(tensor.type)), items(tensor.shape))


def thread_variables(
    file: File, functions: dict[str, EntryPoint], compile: Callable[[int], Graph]
) -> dict[str, EntryPoint]:
    """The functions, with the variables that any of them changes as their last ports."""
    operators = (op for graph in file.model.subgraphs for op in items(graph.operators))
    if not any(file.operator_name(op) == "VAR_HANDLE" for op in operators):
        return functions
    survey, first = _Threader(file, ()), _Threader(file, ())
    for entry in functions.values():
        survey.thread(entry.subgraph)
    initialisers = list(dict.fromkeys(survey.initialisers))
    for index in initialisers:
        first.thread(index)
    constants = {
        name: tensor
        for name, tensor in first.assigned.items()
        if name not in survey.assigned and file.buffer(tensor.buffer).size
    }
    state = sorted(survey.tensors.keys() - constants.keys())
    recorded = next((x.signature.state for x in functions.values() if x.is_ours), ())
    if recorded:
        state = [("", variable.port.name) for variable in recorded]
    threader = _Threader(file, state, {**survey.tensors}, constants)
    if not threader.tensors.keys() >= set(state):
        raise LoadError("its outjax metadata is damaged")
    values = [_zeros(threader.tensors[name]) for name in state]
    for index in initialisers if state and not recorded else ():
        values = list(map(np.asarray, compile(threader.thread(index)).run({}, values)))
    initial = [(name, value) for (_, name), value in zip(state, values)]

    def signature(entry: EntryPoint) -> Signature:
        if entry.is_ours or not state:
            return entry.signature.with_state_as_ports()
        return _with_state(entry.signature, initial)

    return {
        name: EntryPoint(threader.thread(entry.subgraph), signature(entry), entry.is_ours)
        for name, entry in functions.items()
    }


def thread_recurrent_state(file: File, entry: EntryPoint) -> EntryPoint | None:
    """The function with its fused LSTMs' own tensors as state, if it has any."""
    graph = copy.copy(file.model.subgraphs[entry.subgraph])
    graph.tensors, graph.operators = list(items(graph.tensors)), list(items(graph.operators))
    graph.inputs, graph.outputs = list(items(graph.inputs)), list(items(graph.outputs))
    initial = []
    for n, operator in enumerate(graph.operators):
        if file.operator_name(operator) != "UNIDIRECTIONAL_SEQUENCE_LSTM":
            continue
        graph.operators[n] = operator = copy.copy(operator)
        for index in items(operator.inputs)[_LSTM_STATE]:
            tensor = graph.tensors[index]
            if not tensor.isVariable or grid_of(tensor) or entry.signature.state:
                return None
            operator.outputs = [*items(operator.outputs), len(graph.tensors)]
            graph.inputs.append(index)
            graph.outputs.append(len(graph.tensors))
            graph.tensors.append(_unstored(tensor))
            initial.append((text(tensor.name), _zeros(tensor)))
    if not initial:
        return None
    file.model.subgraphs.append(graph)
    return EntryPoint(len(file.model.subgraphs) - 1, _with_state(entry.signature, initial), False)
