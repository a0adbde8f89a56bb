"""Decorators that turn a JAX function into an op."""

from collections.abc import Callable, Sequence
from typing import Any

from outjax.ir import Op, Trait, Type
from outjax.ir.types import broadcast_shapes

Function = Callable[..., Any]

# JAX primitives that become one op, by the primitive's name.
PRIMITIVE_OPS: dict[str, Op] = {}


def core_op(
    infer: Function | None,
    traits: Trait = Trait.NONE,
    *,
    fold: Function | None = None,
    controls: Sequence[int] = (),
) -> Callable[[Function], Op]:
    """An op that targets emit. The function gives its meaning; `op.define` may add a fallback."""
    return lambda compute: Op(compute.__name__, compute, infer, traits, None, fold, controls)


def defined_op(
    infer: Function | None = None, traits: Trait = Trait.NONE, *, controls: Sequence[int] = ()
) -> Callable[[Function], Op]:
    """An op whose meaning is its definition, traced in its place where a target lacks it."""
    return lambda function: Op(function.__name__, function, infer, traits, function, None, controls)


def high_level_op(
    infer: Function | None = None, traits: Trait = Trait.NONE, *, controls: Sequence[int] = ()
) -> Callable[[Function], Op]:
    """A defined op that is recognised in users' programs and named in the report."""
    return defined_op(infer, traits | Trait.HIGH_LEVEL, controls=controls)


def primitive(
    *names: str, traits: Trait = Trait.NONE, controls: Sequence[int] = ()
) -> Callable[[Function], Op]:
    """A defined op that stands for JAX primitives.

    Its keyword-only parameters are filled from the equation's, with a jaxpr given as a `Graph`.
    It returns a tuple exactly when the primitive has several results.
    """

    def declare(function: Function) -> Op:
        op = defined_op(None, traits, controls=controls)(function)
        PRIMITIVE_OPS.update(dict.fromkeys(names, op))
        return op

    return declare


def like_first(x: Type, *_: Type, **__: Any) -> Type:
    return x


def broadcast_alike(*types: Type, **_: Any) -> Type:
    if any(operand.dtype != types[0].dtype for operand in types):
        raise TypeError(f"operands differ in dtype: {', '.join(map(str, types))}")
    return types[0].with_shape(broadcast_shapes(*(operand.shape for operand in types)))


def reduced(x: Type, *, axes: tuple[int, ...], **_: Any) -> Type:
    return x.with_shape(1 if axis in axes else size for axis, size in enumerate(x.shape))
