"""RNN, GRU and LSTM."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array, lax

from outjax.loading.graphs import Rule
from outjax.loading.values import Value
from outjax.targets.onnx.loader.table import RULES

Activation: TypeAlias = Callable[[Array], Array]
State: TypeAlias = list[Array]

_DEFAULT_ACTIVATIONS = {
    "rnn": ["Tanh"],
    "gru": ["Sigmoid", "Tanh"],
    "lstm": ["Sigmoid", "Tanh", "Tanh"],
}


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """Each function takes from the lists of parameters only those that it has."""
    available = {name.lower(): rule for name, rule in RULES.items()}
    available["affine"] = Rule(lambda x, *, alpha=1.0, beta=0.0: alpha * x + beta)
    available["scaledtanh"] = Rule(lambda x, *, alpha=1.0, beta=1.0: alpha * jnp.tanh(beta * x))
    unused = {"alpha": list(alphas), "beta": list(betas)}

    def bound(rule: Rule) -> Activation:
        values = {
            key: rest.pop(0) for key, rest in unused.items() if rest and key in rule.parameters
        }
        return functools.partial(rule.function, **values)

    return [bound(available[name.lower()]) for name in names]


@dataclass(frozen=True)
class _Cell:
    """One direction's recurrence. Each method takes the projected input and the state."""

    weights: Array
    bias: Array
    peepholes: Value
    activations: Sequence[Activation]
    clip: float | None
    linear_before_reset: bool
    input_forget: bool

    def _gate(self, which: int, x: Array) -> Array:
        return self.activations[which](
            x if self.clip is None else jnp.clip(x, -self.clip, self.clip)
        )

    def rnn(self, x: Array, h: Array) -> State:
        return [self._gate(0, x + h @ self.weights.T + self.bias)]

    def gru(self, x: Array, h: Array) -> State:
        x_update, x_reset, x_new = jnp.split(x, 3, -1)
        h_update, h_reset, h_new = jnp.split(h @ self.weights.T + self.bias, 3, -1)
        update, reset = self._gate(0, x_update + h_update), self._gate(0, x_reset + h_reset)
        if self.linear_before_reset:
            recalled = reset * h_new
        else:
            recalled = (reset * h) @ jnp.split(self.weights, 3)[2].T + jnp.split(self.bias, 3)[2]
        return [(1 - update) * self._gate(1, x_new + recalled) + update * h]

    def lstm(self, x: Array, h: Array, c: Array) -> State:
        def gate(total: Array, which: int, seen: Array) -> Array:
            if self.peepholes is not None:
                total = total + jnp.split(self.peepholes, 3)[which] * seen
            return self._gate(0, total)

        i, o, f, new = jnp.split(x + h @ self.weights.T + self.bias, 4, -1)
        admitted = gate(i, 0, c)
        c = (1 - admitted if self.input_forget else gate(f, 2, c)) * c + admitted * self._gate(
            1, new
        )
        return [gate(o, 1, c) * self.activations[2](c), c]


def _unrolled(
    cell: Callable[..., State], x: Array, state: State, lengths: Value, reverse: bool
) -> State:
    """All outputs and the last state. Beyond its length a sequence rests and gives zeros."""

    def step(state: State, item: tuple[Array, Value]) -> tuple[State, Array]:
        following, live = cell(item[0], *state), item[1]
        if live is None:
            return following, following[0]
        state = [jnp.where(live, new, old) for new, old in zip(following, state)]
        return state, jnp.where(live, state[0], 0)

    live = None if lengths is None else (jnp.arange(x.shape[0])[:, None] < lengths)[..., None]
    state, outputs = lax.scan(step, state, (x, live), reverse=reverse)
    return [outputs, *state]


def _recurrence(
    kind: str,
    x: Array,
    w: Array,
    r: Array,
    biases: Value = None,
    lengths: Value = None,
    h: Value = None,
    c: Value = None,
    peepholes: Value = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> State:
    if layout:
        x = x.swapaxes(0, 1)
        h, c = (None if part is None else part.swapaxes(0, 1) for part in (h, c))
    directions, defaults = w.shape[0], _DEFAULT_ACTIVATIONS[kind]
    functions = _activations(
        activations or defaults * directions, activation_alpha, activation_beta
    )
    zeros = jnp.zeros((directions, x.shape[1], r.shape[2]), x.dtype)
    initial = [zeros if part is None else part for part in ((h, c) if kind == "lstm" else (h,))]
    biases = jnp.zeros((directions, 2 * w.shape[1]), x.dtype) if biases is None else biases
    passes = []
    for index in range(directions):
        input_bias, state_bias = jnp.split(biases[index], 2)
        cell = _Cell(
            r[index],
            state_bias,
            None if peepholes is None else peepholes[index],
            functions[index * len(defaults) :],
            clip,
            bool(linear_before_reset),
            bool(input_forget),
        )
        state, reverse = [part[index] for part in initial], direction == "reverse" or index == 1
        passes.append(
            _unrolled(getattr(cell, kind), x @ w[index].T + input_bias, state, lengths, reverse)
        )
    outputs, *last = (jnp.stack(parts, -3) for parts in zip(*passes))
    if layout:
        return [outputs.transpose(2, 0, 1, 3), *(part.swapaxes(0, 1) for part in last)]
    return [outputs, *last]


for _kind in _DEFAULT_ACTIVATIONS:
    RULES[_kind.upper()] = Rule(functools.partial(_recurrence, _kind), untrained=(5, 6))
