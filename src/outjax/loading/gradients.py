"""Differentiating a function by a stored VJP.

`jax.custom_vjp` would forbid forward mode. Here the tangent is a linear primitive whose
transpose is the stored VJP, and whose value is that VJP transposed in turn.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import zero_from_primal
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from outjax.loading.values import is_float

Flat: TypeAlias = Callable[..., list[Array]]

# Operands are `count` primals and then tangents. `push` maps those to the results, and `pull`
# maps the primals and the results' cotangents to the tangents' cotangents.
_tangent = Primitive("outjax_stored_tangent")
_tangent.multiple_results = True


@_tangent.def_impl
def _push(*operands: Array, push: Flat, **_: Any) -> list[Array]:
    return push(*operands)


@_tangent.def_abstract_eval
def _tangent_types(*operands: Any, push: Flat, **_: Any) -> list[Any]:
    return jax.make_jaxpr(push)(*operands).out_avals


def _transpose(cotangents: Any, *operands: Any, pull: Flat, count: int, **_: Any) -> list[Any]:
    pulled = pull(*operands[:count], *map(ad.instantiate_zeros, cotangents))
    linear = map(ad.is_undefined_primal, operands[count:])
    return [None] * count + [x if wanted else None for x, wanted in zip(pulled, linear)]


def _jvp(primals: Any, tangents: Any, *, push: Flat, **_: Any) -> Any:
    return jax.jvp(push, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _batch(mapped: Any, operands: Any, axes: Any, *, push: Flat, pull: Flat, count: int) -> Any:
    leading = [
        jnp.broadcast_to(x, (mapped.size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes)
    ]
    results = _tangent.bind(*leading, push=jax.vmap(push), pull=jax.vmap(pull), count=count)
    return results, [0] * len(results)


ad.primitive_transposes[_tangent] = _transpose
ad.primitive_jvps[_tangent] = _jvp
batching.fancy_primitive_batchers[_tangent] = _batch
mlir.register_lowering(_tangent, mlir.lower_fun(_push, multiple_results=True))


def _floats(arrays: Sequence[Array], like: Sequence[Array]) -> list[Array]:
    return [array for array, model in zip(arrays, like) if is_float(model.dtype)]


def with_stored_vjp(forward: Flat, backward: Flat) -> Flat:
    """A function of a list of weights, which count as constants, and a list of inputs.

    `forward` takes both, flat. `backward` also takes a cotangent for each float output, and
    gives one for each float input.
    """
    function = jax.custom_jvp(lambda weights, inputs: forward(*weights, *inputs))

    @function.defjvp
    def push_forward(primals: Any, tangents: Any) -> Any:
        weights, inputs = primals
        outputs = function(weights, inputs)
        count = len(weights) + len(inputs)
        types = [(y.shape, y.dtype) for y in _floats(outputs, outputs)]

        def push(*operands: Array) -> list[Array]:
            zeros = [jnp.zeros(*type_) for type_ in types]
            _, transposed = jax.vjp(lambda *cts: backward(*operands[:count], *cts), *zeros)
            return list(transposed(list(operands[count:])))

        operands = [*weights, *inputs, *_floats(tangents[1], inputs)]
        pushed = iter(_tangent.bind(*operands, push=push, pull=backward, count=count))
        return outputs, [
            next(pushed) if is_float(y.dtype) else zero_from_primal(y) for y in outputs
        ]

    return function
