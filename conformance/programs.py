"""Seeded random programs, on values that exporters tend to get wrong.

Floats are small multiples of a quarter, so sums and products of them are exact in any order. A
result that is rounded is an output only: comparing or sorting it could make rounding a difference.
"""

import functools
import random
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from conformance.cases import Case

_DTYPES = ("float32",) * 4 + ("int32",) * 2 + ("int8", "int16", "uint8", "uint16", "uint32", "bool")
_LENGTHS = (0, 1, 1, *(2, 3, 4, 5) * 4)
_FLOATS = (np.nan, np.inf, -np.inf, *(0, 1, -1, 2, 0.5, -0.25, 2.5, -3.5, 3, -8) * 3)
_STEPS_IN_A_PROGRAM = 6


def _awkward(rng: random.Random, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    dtype = np.dtype(dtype)
    choices: tuple[Any, ...] = _FLOATS if dtype.kind == "f" else (False, True)
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        small = [n for n in (-7, -3, -2, -1, -1, 0, 0, 1, 1, 2, 3, 4, 5, 8, 32) if n >= low]
        choices = (low, high, low + 1, high - 1, *small)
    return np.array(rng.choices(choices, k=int(np.prod(shape))), dtype).reshape(shape)


class _Scope:
    """The exact values computed so far, and the choices that extend them."""

    def __init__(self, rng: random.Random, indices: Array, values: tuple[Array, ...]) -> None:
        self.rng, self.indices, self.values = rng, indices, list(values)

    def pick(self, *options: Any) -> Any:
        return self.rng.choice(options)

    def axis(self, x: Array) -> int:
        return self.rng.randrange(x.ndim)

    def index(self) -> Array:
        return self.indices[self.rng.randrange(len(self.indices))]

    def like(self, x: Array) -> Array:
        """Another value of the same type: computed, constant, or one constant throughout."""
        same = [y for y in self.values if y.dtype == x.dtype and y.size]
        if same and self.rng.random() < 0.7:
            return jnp.resize(jnp.flip(self.pick(*same)), x.shape)
        return jnp.broadcast_to(_awkward(self.rng, self.pick((), x.shape), x.dtype), x.shape)


Step = Callable[[_Scope, Array], Any]
_STEPS: list[tuple[Step, str, bool, bool]] = []


def _step(
    kinds: str = "fiub", *, needs_elements: bool = False, rounds: bool = False
) -> Callable[[Step], None]:
    """Decorator: a step for arrays of these dtype kinds, which have at least one axis."""
    return lambda step: _STEPS.append((step, kinds, needs_elements, rounds))


@_step("fiu")
def _(s: _Scope, x: Array) -> Array:
    return s.pick(lax.add, lax.sub, lax.mul, lax.max, lax.min, lax.rem, jnp.mod)(x, s.like(x))


@_step("iu")
def _(s: _Scope, x: Array) -> Array:
    shifts = (lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic)
    return s.pick(lax.div, jnp.floor_divide, *shifts)(x, s.like(x))


@_step("iub")
def _(s: _Scope, x: Array) -> Array:
    return s.pick(lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor)(x, ~s.like(x))


@_step("iu")
def _(s: _Scope, x: Array) -> Array:
    return s.pick(lax.neg, lax.sign, jnp.abs, lax.clz, lax.population_count, jnp.square)(x)


@_step("f")
def _(s: _Scope, x: Array) -> Array:
    return s.pick(lax.floor, lax.ceil, lax.round, jnp.round, lax.sign, lax.abs, lax.is_finite)(x)


@_step("f", rounds=True)
def _(s: _Scope, x: Array) -> Array:
    names = "exp expm1 log log1p sqrt cbrt erf erfc erf_inv lgamma asin atan asinh acosh atanh sinh"
    return getattr(lax, s.pick(*names.split()))(x)


@_step("fiu", rounds=True)
def _(s: _Scope, x: Array) -> Array:
    return x.astype(np.float32) / (jnp.abs(s.like(x).astype(np.float32)))


@_step()
def _(s: _Scope, x: Array) -> Array:
    return x.astype(s.pick(*(name for name in _DTYPES if name != "float32")))


@_step()
def _(s: _Scope, x: Array) -> tuple[Array, Array]:
    holds = s.pick(jnp.less, jnp.greater_equal, jnp.equal, jnp.not_equal)(x, s.like(x))
    return holds, jnp.where(holds, x, s.like(x))


@_step("fiu")
def _(s: _Scope, x: Array) -> Array:
    return lax.clamp(s.like(x), x, s.like(x))


@_step()
def _(s: _Scope, x: Array) -> Array:
    axis = s.axis(x)
    return s.pick(
        lambda: jnp.moveaxis(x, axis, 0),
        lambda: jnp.concatenate([x, s.like(x)], axis)[:: s.pick(-2, -1, 2)],
        lambda: jnp.stack([x, s.like(x)], axis)[..., 1:],
        lambda: jnp.roll(x, s.pick(-1, 2), axis).reshape(x.shape[::-1]),
    )()


@_step(needs_elements=True)
def _(s: _Scope, x: Array) -> Array:
    edges = [(s.pick(-1, 0, 1), s.pick(0, 1), s.pick(0, 0, 1)) for _ in x.shape]
    return lax.pad(x, s.like(x).ravel()[0], edges)


@_step()
def _(s: _Scope, x: Array) -> Array:
    return s.pick(jnp.sum, jnp.any, jnp.all, jnp.cumsum)(x, s.axis(x))


@_step(needs_elements=True)
def _(s: _Scope, x: Array) -> Array:
    return s.pick(jnp.max, jnp.min, jnp.argmax, jnp.argmin)(x, s.axis(x))


@_step("fiu", rounds=True)
def _(s: _Scope, x: Array) -> Array:
    return s.pick(jnp.prod, jnp.cumprod)(x, s.axis(x))


@_step("fiu")
def _(s: _Scope, x: Array) -> Array:
    return s.pick(lax.cummax, lax.cummin, lax.cumsum)(x, s.axis(x), s.pick(False, True))


@_step()
def _(s: _Scope, x: Array) -> Any:
    order = lax.broadcasted_iota(np.int32, x.shape, axis := s.axis(x))
    return lax.sort((x, s.like(x), order), axis, num_keys=s.pick(1, 2))


@_step("fiu", needs_elements=True)
def _(s: _Scope, x: Array) -> Any:
    # top_k orders by the sign bit of NaN and zero, which arithmetic leaves unspecified.
    x = jnp.where(x != x, np.nan, jnp.where(x == 0, 0, x)) if x.dtype.kind == "f" else x
    return lax.top_k(x, s.rng.randint(1, x.shape[-1]))


@_step("fiu")
def _(s: _Scope, x: Array) -> Array:
    return jnp.searchsorted(jnp.sort(x.ravel()), s.like(x), s.pick("left", "right"))


@_step(needs_elements=True)
def _(s: _Scope, x: Array) -> Array:
    return jnp.take(x, s.indices[: s.pick(0, 2, 5)], s.axis(x), mode=s.pick("fill", "clip", "wrap"))


@_step(needs_elements=True)
def _(s: _Scope, x: Array) -> Array:
    # Which of several updates sets an element is unspecified, so "set" gets one index.
    method = s.pick("set", "max", "min", *(("add", "multiply") if x.dtype.kind != "b" else ()))
    where = s.index() if method == "set" else s.indices[:4]
    update = s.like(jnp.zeros(where.shape + x.shape[1:], x.dtype))
    return getattr(jnp.asarray(x).at[where], method)(update, mode=s.pick("drop", "clip"))


@_step(needs_elements=True)
def _(s: _Scope, x: Array) -> tuple[Array, Array]:
    sizes = [s.rng.randint(1, length) for length in x.shape]
    block = lax.dynamic_slice(x, [s.index() for _ in sizes], sizes)
    return block, lax.dynamic_update_slice(s.like(x), block, [s.index() for _ in sizes])


@_step("fi")
def _(s: _Scope, x: Array) -> Array:
    return jnp.tensordot(x[:2], s.like(x)[:2], [tuple(range(1, x.ndim))] * 2)


@_step("iu", needs_elements=True)
def _(s: _Scope, x: Array) -> Array:
    window, strides = ([s.pick(1, 2, 3) for _ in x.shape] for _ in range(2))
    combine = s.pick(lax.add, lax.max, lax.bitwise_xor)
    return lax.reduce_window(x, x.dtype.type(0), combine, window, strides, "SAME")


@_step("fiu")
def _(s: _Scope, x: Array) -> Any:
    other = s.like(x)
    return s.pick(
        lambda: lax.switch(s.index(), [lambda: x + other, lambda: other, lambda: x[::-1]]),
        lambda: lax.fori_loop(0, jnp.clip(s.index(), -1, 3), lambda _, y: y - other, x),
        lambda: lax.scan(lambda c, y: (c + y, c), other.sum(0, x.dtype), x, reverse=True),
    )()


def _program(seed: int, indices: Array, *inputs: Array) -> list[Array]:
    s, results = _Scope(random.Random(seed), indices, inputs), []
    for _ in range(_STEPS_IN_A_PROGRAM):
        x = jnp.atleast_1d(s.pick(*s.values[-3:]))
        fitting = [
            (step, rounds)
            for step, kinds, needs_elements, rounds in _STEPS
            if x.dtype.kind in kinds and (x.size or not needs_elements)
        ]
        step, rounds = s.pick(*fitting)
        made = step(s, x)
        made = list(made) if isinstance(made, tuple | list) else [made]
        results += made
        s.values += [] if rounds else made
    return results


def random_case(seed: int) -> Case:
    """The program is drawn as it is traced; `jax.make_jaxpr` shows it."""
    rng = random.Random(f"inputs {seed}")
    shapes = [tuple(rng.choices(_LENGTHS, k=rng.randint(1, 3))) for _ in range(3)]
    inputs = [_awkward(rng, shape, rng.choice(_DTYPES)) for shape in shapes]
    return Case(functools.partial(_program, seed), (_awkward(rng, (6,), np.int32), *inputs))
