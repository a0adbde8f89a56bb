"""Calls, branches, loops, and the tensor lists that loops fill."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax.loading.values import (
    Value,
    canonical,
    has_symbols,
    is_float,
    is_known,
    number,
    numbers,
    to_jax,
)
from outjax.targets.savedmodel import compat
from outjax.targets.savedmodel.compat import FuncGraph, Operation, Tensor
from outjax.targets.savedmodel.loader.interpreter import Frame, attribute, interprets, translates


@dataclass(frozen=True)
class _BlankList:
    """A tensor list with nothing in it yet. Once written to, a list is the stack of its items."""

    length: Any
    dtype: np.dtype

    def filled(self, item_shape: Sequence[Any]) -> Array:
        return jnp.zeros((self.length, *item_shape), self.dtype)


@interprets("TensorListReserve")
def _load_tensor_list_reserve(frame: Frame, op: Operation, inputs: list[Value]) -> list[Value]:
    blank = _BlankList(number(inputs[1]), canonical(attribute(op, "element_dtype")))
    shape = numbers(inputs[0])
    return [blank if any(size == -1 for size in shape) else blank.filled(shape)]


@interprets("TensorListSetItem")
def _load_tensor_list_set_item(frame: Frame, op: Operation, inputs: list[Value]) -> list[Value]:
    if attribute(op, "resize_if_index_out_of_bounds"):
        raise NotImplementedError("of a list that grows")
    items, index, item = inputs[0], to_jax(inputs[1]), to_jax(inputs[2])
    items = items.filled(item.shape) if isinstance(items, _BlankList) else items
    return [lax.dynamic_update_index_in_dim(items, item, index, 0, allow_negative_indices=False)]


translates("TensorListFromTensor", "TensorListStack", raw=[1])(lambda items, shape: items)
translates("TensorListGetItem", raw=[2])(lambda items, i, shape: jnp.take(items, i, 0, mode="clip"))
translates("TensorListLength")(lambda items: jnp.asarray(items.shape[0], jnp.int32))


def _graphs(op: Operation, name: str) -> list[FuncGraph]:
    functions = op.get_attr(name)
    functions = functions if isinstance(functions, list) else [functions]
    return [compat.called_graph(op, function.name) for function in functions]


@interprets("PartitionedCall", "StatefulPartitionedCall")
def _load_partitioned_call(frame: Frame, op: Operation, inputs: list[Value]) -> list[Value]:
    return frame.call(_graphs(op, "f")[0], inputs)


def _arrays(frame: Frame, graph: FuncGraph, arguments: list[Value]) -> list[Array]:
    return [to_jax(x) for x in frame.call(graph, arguments)]


@interprets("If", "StatelessIf")
def _load_if(frame: Frame, op: Operation, inputs: list[Value]) -> list[Value]:
    condition, *arguments = inputs
    on_true, on_false = *_graphs(op, "then_branch"), *_graphs(op, "else_branch")
    if is_known(condition):
        return frame.call(on_true if condition else on_false, arguments)
    branches = (
        functools.partial(_arrays, frame, graph, arguments) for graph in (on_true, on_false)
    )
    return lax.cond(condition.reshape(()).astype(bool), *branches)


@interprets("Case", "StatelessCase")
def _load_case(frame: Frame, op: Operation, inputs: list[Value]) -> list[Value]:
    index, *arguments = inputs
    branches = [functools.partial(_arrays, frame, g, arguments) for g in _graphs(op, "branches")]
    index = to_jax(index)
    return lax.switch(jnp.where(index < 0, len(branches) - 1, index), branches)


def _origin(tensor: Tensor) -> Tensor:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def _inputs_read(graph: FuncGraph, tensors: Sequence[Tensor]) -> set[int]:
    seen, pending = set(), list(tensors)
    while pending:
        tensor = pending.pop()
        if tensor.name not in seen:
            seen.add(tensor.name)
            pending += tensor.op.inputs
    return {index for index, x in enumerate(graph.inputs) if x.name in seen}


State = dict[int, Any]  # some of a loop's values, by position


@dataclass(frozen=True)
class _Loop:
    frame: Frame
    condition: FuncGraph
    body: FuncGraph
    fixed: State  # what the loop passes on unchanged

    def _enter(self, graph: FuncGraph, state: State) -> Frame:
        values = {**self.fixed, **state}
        return self.frame.enter(graph, [values.get(index) for index in range(len(graph.inputs))])

    def goes_on(self, state: State) -> Array:
        result = self._enter(self.condition, state).value(self.condition.outputs[0])
        return to_jax(result).reshape(()).astype(bool)

    def step(self, state: State) -> State:
        frame = self._enter(self.body, state)
        return {index: to_jax(frame.value(self.body.outputs[index])) for index in state}

    def count(self, state: State) -> tuple[Array, State]:
        """The number of steps, and the state after them."""
        return lax.while_loop(
            lambda loop: self.goes_on(loop[1]),
            lambda loop: (loop[0] + 1, self.step(loop[1])),
            (jnp.int32(0), state),
        )

    def known_count(self, state: State) -> int | None:
        """The number of steps, if the condition rests on known values alone."""
        needed, values = (
            _inputs_read(self.condition, self.condition.outputs),
            {**self.fixed, **state},
        )
        while more := _inputs_read(self.body, [self.body.outputs[i] for i in needed]) - needed:
            needed |= more
        if not all(is_known(values[index]) and not has_symbols(values[index]) for index in needed):
            return None
        with jax.ensure_compile_time_eval():
            return int(self.count({i: to_jax(state[i]) for i in needed & state.keys()})[0])

    def started(self, state: State) -> State:
        """The state as arrays. One step shows the shape of what blank lists will hold."""
        blank = {index: x for index, x in state.items() if isinstance(x, _BlankList)}
        arrays = {index: to_jax(x) for index, x in state.items() if index not in blank}
        if blank:
            after = jax.eval_shape(lambda arrays: self.step({**arrays, **blank}), arrays)
            arrays |= {index: x.filled(after[index].shape[1:]) for index, x in blank.items()}
        return arrays


@interprets("While", "StatelessWhile")
def _load_while(frame: Frame, op: Operation, inputs: list[Value]) -> list[Value]:
    condition, body = *_graphs(op, "cond"), *_graphs(op, "body")
    fixed = {i: x for i, x in enumerate(inputs) if _origin(body.outputs[i]) is body.inputs[i]}
    state = {index: x for index, x in enumerate(inputs) if index not in fixed}
    loop = _Loop(frame, condition, body, fixed)
    steps, state = loop.known_count(state), loop.started(state)
    if steps is None:
        state = _open_ended(loop, state)
    else:
        state = lax.scan(lambda state, _: (loop.step(state), None), state, length=steps)[0]
    return [fixed[index] if index in fixed else state[index] for index in range(len(inputs))]


def _floats(state: State) -> State:
    return {index: x for index, x in state.items() if is_float(x.dtype) or x.dtype.kind == "c"}


def _open_ended(loop: _Loop, start: State) -> State:
    """A loop of unknown length, which JAX cannot reverse since it cannot store every state.

    Its backward pass computes each state afresh, so takes time quadratic in the number of steps.
    """
    known = {index: x for index, x in loop.fixed.items() if not isinstance(x, Array)}

    def given(arrays: State) -> _Loop:
        return replace(loop, fixed={**known, **arrays})

    @jax.custom_vjp
    def run(start: State, arrays: State) -> State:
        return given(arrays).count(start)[1]

    def forward(start: State, arrays: State) -> tuple[State, Any]:
        steps, end = given(arrays).count(start)
        return end, (steps, start, arrays)

    def backward(residuals: Any, cotangents: State) -> tuple[State, State]:
        steps, start, arrays = residuals

        def step_back(done: Array, totals: tuple[State, State]) -> tuple[State, State]:
            state = lax.fori_loop(1, steps - done, lambda _, s: given(arrays).step(s), start)

            def step(floats: State, weights: State) -> State:
                return _floats(given({**arrays, **weights}).step({**state, **floats}))

            earlier, more = jax.vjp(step, _floats(state), _floats(arrays))[1](totals[0])
            return earlier, jax.tree.map(jnp.add, totals[1], more)

        zeros = jax.tree.map(jnp.zeros_like, _floats(arrays))
        totals = lax.fori_loop(0, steps, step_back, (_floats(cotangents), zeros))
        return dict.fromkeys(start) | totals[0], dict.fromkeys(arrays) | totals[1]

    run.defvjp(forward, backward)
    return run(start, {index: x for index, x in loop.fixed.items() if index not in known})
