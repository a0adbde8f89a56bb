"""The hostile sweep: programs exported on a tame example, and run on inputs that it never saw.

A program chains steps and returns every value. A step is right if it agrees with JAX's whole
program, or with JAX's step on the file's own previous value, so rounding never builds up.
"""

import functools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, nn

WIDTH = 4
ROWS = (1, 2, 7)
SHAPES = f"n, {WIDTH}"
_STEPS_IN_A_PROGRAM = 5
_LOWEST = np.finfo(np.float32).min
_ACTIVATIONS = (
    *(nn.relu, nn.relu6, nn.leaky_relu, nn.elu, nn.gelu, nn.silu, nn.softplus, nn.mish),
    *(nn.sigmoid, jnp.tanh, nn.hard_swish, nn.hard_sigmoid, lambda x: jnp.clip(x, -1, 1)),
)

Function = Callable[[Array], Array]


class Step(NamedTuple):
    name: str
    function: Function
    sums: bool  # its rounding follows its largest term


_MAKERS: list[tuple[Callable[[random.Random], Function], bool]] = []


def _step(*, sums: bool = False) -> Callable[[Callable[[random.Random], Function]], None]:
    """Decorator: draws a function of `f32[rows, WIDTH]`, whose result may have other rows."""
    return lambda maker: _MAKERS.append((maker, sums))


def _weights(rng: random.Random, *shape: int) -> np.ndarray:
    return np.random.default_rng(rng.randrange(2**32)).standard_normal(shape, np.float32) / 2


def _finite(x: Array) -> Array:
    """For the ops that docs/numerics.md lets follow their kernels on NaN and infinity."""
    return jnp.clip(jnp.nan_to_num(x), -30, 30)


def _inside_region(rng: random.Random, f: Function) -> Function:
    return rng.choice(
        [
            f,
            lambda x: lax.map(f, x),
            lambda x: lax.cond(jnp.sum(x > 0) % 2 == 0, f, lambda x: f(x[:, ::-1]), x),
            lambda x: lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, f(s[1])), (0, x))[1],
        ]
    )


@_step()
def activation(rng: random.Random) -> Function:
    return _inside_region(rng, rng.choice(_ACTIVATIONS))


@_step()
def guarded_activation(rng: random.Random) -> Function:
    f = rng.choice(_ACTIVATIONS)
    return rng.choice(
        [
            lambda x: jnp.where(jnp.isnan(x), 0.5, f(x)),
            lambda x: jnp.where(jnp.isfinite(x), f(x), 0),
            lambda x: jnp.nan_to_num(f(x / jnp.abs(x[:, ::-1])), nan=7, posinf=8, neginf=9),
            lambda x: f(jnp.where(x == x, x, 1)),
            lambda x: jnp.where(x > 0, f(x), 0),
        ]
    )


@_step()
def small_values_magnified(rng: random.Random) -> Function:
    f = _inside_region(rng, rng.choice([nn.sigmoid, nn.softplus, jnp.exp]))
    g = rng.choice(
        [
            jnp.log,
            lambda p: p / p.sum(1, keepdims=True),
            lambda p: jnp.log(lax.top_k(p, WIDTH)[0]),
            lambda p: jnp.log(p[:, np.array([2, 0, 3, 1])] * 0.5),
            lambda p: lax.map(jnp.log, p),
            lambda p: lax.rsqrt(p.reshape(-1, 2, 2).swapaxes(1, 2).reshape(-1, WIDTH)),
        ]
    )
    return lambda x: g(f(_finite(x) - 25))


@_step()
def at_the_end_of_a_range(rng: random.Random) -> Function:
    g = rng.choice([lambda y: jnp.sqrt(1 - y * y), jnp.arccos, lambda y: jnp.log1p(-y)])
    f = _inside_region(rng, jnp.tanh)
    return lambda x: jnp.isnan(g(f(x))).astype(x.dtype)


@_step()
def scaled(rng: random.Random) -> Function:
    centre = np.float32(rng.choices([1.7e9, 101325, 3, -0.5], k=WIDTH))
    spread = np.float32(rng.choices([300, 41, 0.7, 1e-4], k=WIDTH))
    return rng.choice(
        [
            lambda x: (x - centre) / spread,
            lambda x: (x - centre) * spread + 1,
            # By rows: JAX 0.10 multiplies by a broadcast divisor's reciprocal, unless n is 1.
            lambda x: lax.map(lambda r: jnp.floor(r / jnp.arange(40.0, 40 + WIDTH)), jnp.round(x)),
            lambda x: jnp.sort(x * 0.7, 1),
            lambda x: x * 0,
        ]
    )


@_step()
def arithmetic(rng: random.Random) -> Function:
    return rng.choice(
        [
            *(jnp.exp, jnp.log, jnp.sqrt, lax.rsqrt, jnp.sin, jnp.square, jnp.sign, jnp.floor),
            *(lambda x: x**3.0, lambda x: jnp.abs(x) ** 1.5, lambda x: 1 / jnp.abs(x)),
            lambda x: jnp.maximum(x, x[:, ::-1]),
            lambda x: jnp.where(~(x < x[:, ::-1]), 1.0, x),
            lambda x: x.astype(jnp.int32).astype(x.dtype),
        ]
    )


@_step()
def narrowed(rng: random.Random) -> Function:
    dtype = rng.choice([jnp.float16, jnp.float8_e4m3fn, jnp.float8_e5m2])
    return rng.choice(
        [
            lambda x: (x.astype(dtype) == 1).astype(x.dtype),
            lambda x: jnp.isfinite(jnp.square(x.astype(jnp.float16))).astype(x.dtype),
            lambda x: jnp.floor(x.astype(jnp.float16)).astype(x.dtype),
            lambda x: jnp.isnan(x.astype(dtype)).astype(x.dtype),
        ]
    )


@_step()
def fewer_rows(rng: random.Random) -> Function:
    return rng.choice([lambda x: x[1:], lambda x: x[:-1], lambda x: jnp.diff(x, axis=0)])


@_step()
def extreme(rng: random.Random) -> Function:
    f = rng.choice([jnp.abs, jnp.sqrt, nn.relu, jnp.negative])
    return rng.choice(
        [
            lambda x: f(x).max(0, initial=0, keepdims=True),
            lambda x: f(x).min(0, initial=np.inf, keepdims=True),
            lambda x: (x > 0).all(0, keepdims=True).astype(x.dtype),
            lambda x: (x > 0).sum(0, keepdims=True).astype(x.dtype),
            lambda x: nn.one_hot(f(x).argmax(1), WIDTH),
            lambda x: jnp.sort(x, 0),
            lambda x: jnp.take(x, jnp.argsort(x[:, 0]), 0, mode="clip"),
        ]
    )


@_step(sums=True)
def statistic(rng: random.Random) -> Function:
    axis = rng.randrange(2)
    return rng.choice(
        [
            lambda x: x.sum(0, keepdims=True),
            lambda x: x.mean(0, keepdims=True),
            lambda x: jnp.cumsum(x, axis),
            lambda x: nn.logsumexp(x, 0, keepdims=True),
            lambda x: nn.log_softmax(x, axis),
            lambda x: _finite(x).T @ _finite(x) / 900,
        ]
    )


@_step()
def normalised(rng: random.Random) -> Function:
    axis = rng.randrange(2)
    return rng.choice(
        [
            lambda x: nn.softmax(jnp.clip(jnp.nan_to_num(x), -1e30, 1e30), axis),
            lambda x: jnp.nan_to_num(nn.softmax(jnp.where(x > 0, x, -np.inf), axis)),
            lambda x: _finite(x) * lax.rsqrt(jnp.square(_finite(x)).mean(1, keepdims=True) + 1e-3),
        ]
    )


@_step()
def pooled(rng: random.Random) -> Function:
    window = (rng.choice([2, 3]), 1), (rng.choice([1, 2]), 1), rng.choice(["VALID", "SAME"])
    return rng.choice(
        [
            lambda x: lax.reduce_window(jnp.where(x == x, x, 0), -np.inf, lax.max, *window),
            lambda x: lax.reduce_window(jnp.where(x == x, x, 0), np.inf, lax.min, *window),
            lambda x: jnp.nan_to_num(lax.reduce_window(x, -np.inf, lax.max, *window), nan=5),
            lambda x: lax.reduce_window(_finite(x), 0.0, lax.add, *window) / window[0][0] / 30,
        ]
    )


@_step()
def layer(rng: random.Random) -> Function:
    kernel, f = _weights(rng, WIDTH, WIDTH, 3) / 30, rng.choice(_ACTIVATIONS)
    stride, padding = rng.choice([1, 2]), rng.choice(["VALID", "SAME"])
    return rng.choice(
        [
            lambda x: f(lax.conv(_finite(x).T[None], kernel, (stride,), padding))[0].T,
            lambda x: f(_finite(x) @ kernel[..., 0] + kernel[0, :, 1]),
        ]
    )


@_step()
def attention(rng: random.Random) -> Function:
    future, padding = (rng.choice([-np.inf, _LOWEST, 0.7 * _LOWEST, -1e30]) for _ in range(2))

    def attend(x: Array) -> Array:
        q = jnp.tanh(_finite(x))
        causal = jnp.arange(x.shape[0])[:, None] >= jnp.arange(x.shape[0])
        scores = q @ q.T / 2 + jnp.where(x[:, 0] > 0, 0, padding)
        return nn.softmax(jnp.where(causal, scores, future)) @ q

    return attend


@_step()
def recurrence(rng: random.Random) -> Function:
    wx, wh = _weights(rng, WIDTH, 3 * WIDTH) / 10, _weights(rng, WIDTH, 3 * WIDTH)

    def gru(h: Array, x: Array) -> tuple[Array, Array]:
        (a, b, c), (d, e, f) = jnp.split(x @ wx, 3, 1), jnp.split(h @ wh, 3, 1)
        update, reset = nn.sigmoid(a + d), nn.sigmoid(b + e)
        return ((1 - update) * jnp.tanh(c + reset * f) + update * h,) * 2

    cell = rng.choice([gru, lambda h, x: (jnp.maximum(h, x), h)])

    def run(x: Array) -> Array:
        last, history = lax.scan(cell, jnp.ones((1, WIDTH)), _finite(x)[:, None])
        return jnp.concatenate([history[:, 0], last])

    return run


def steps_of(seed: int) -> list[Step]:
    rng = random.Random(f"hostile {seed}")
    odds = [3 if maker.__name__ == "fewer_rows" else 1 for maker, _ in _MAKERS]
    makers = rng.choices(_MAKERS, odds, k=_STEPS_IN_A_PROGRAM)
    return [Step(maker.__name__, maker(rng), sums) for maker, sums in makers]


def program(steps: list[Step], x: Array) -> list[Array]:
    values = [x]
    for step in steps:
        values.append(step.function(values[-1]))
    return values[1:]


def hostile_inputs(seed: int, lengths: Sequence[int]) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(seed)
    edges = [np.nan, np.inf, -np.inf, 0, 1e30, -1e30, 1e-30, -1e-30, 1.0004, 300, 1e4, 41, 8.7]
    for rows in lengths:
        tame = rng.standard_normal((rows, WIDTH))
        special = np.where(rng.random(tame.shape) < 0.5, rng.choice(edges, tame.shape), tame)
        offset = rng.choice([1.7e9, 101325, -22, 8.5]) + tame
        yield from (x.astype(np.float32) for x in (special, offset, np.round(tame) * 41))


def _agrees(actual: np.ndarray, expected: Any, operand: np.ndarray, step: Step) -> np.ndarray:
    terms = np.abs(operand[np.isfinite(operand)]).max(initial=1) if step.sums else 1
    return np.isclose(actual, expected, 2e-4, 2e-5 * terms, equal_nan=True)


def _has_subnormals(x: np.ndarray) -> bool:
    return bool(((x != 0) & (np.abs(x) < np.finfo(x.dtype).tiny)).any())


def first_difference(
    seed: int, lengths: Sequence[int], run: Callable[[np.ndarray], list[np.ndarray]]
) -> str | None:
    """`run` is the file of `functools.partial(program, steps_of(seed))`."""
    steps = steps_of(seed)
    whole, each = jax.jit(functools.partial(program, steps)), [jax.jit(s.function) for s in steps]
    for x in hostile_inputs(seed, lengths):
        try:
            expected = whole(x)
        except (TypeError, ValueError, IndexError):
            continue  # JAX itself refuses this size
        actual = run(x)
        for step, alone, operand, got, wanted in zip(steps, each, [x, *actual], actual, expected):
            if got.shape != wanted.shape:
                return f"{step.name} of {operand.shape} gives {got.shape}, not {wanted.shape}"
            if _has_subnormals(operand):
                break  # XLA flushes them, and a runtime need not
            if not (right := _agrees(got, wanted, operand, step)).all():
                wanted = np.asarray(alone(operand))
                right |= _agrees(got, wanted, operand, step)
            if not right.all():
                row = np.argwhere(~right)[0][0]
                given = operand.tolist() if len(operand) != len(got) else operand[row]
                return f"{step.name} of {given} gives {got[row]}, not {wanted[row]}"
    return None
