"""A whole TensorFlow function as a JAX function of its variables and its inputs."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import Array

from outjax.errors import Refusal, UsageError
from outjax.loading.values import canonical, to_jax
from outjax.targets.savedmodel import compat, variables
from outjax.targets.savedmodel.compat import Operation, tf
from outjax.targets.savedmodel.loader.gradients import with_own_gradients
from outjax.targets.savedmodel.loader.interpreter import RULES, Frame, Untranslatable, walk

_HARMLESS = {"Assert", "DisableCopyOnRead", "NoOp", "Placeholder"}
# On int64 these can give what int32 cannot hold. Other ops on it only pass indices round.
_OVERFLOWING = {"Mul", "Prod", "Pow", "Square", "LeftShift", "RightShift", "Bitcast", "Sum"}


def _needs_x64(op: Operation) -> bool:
    dtypes = {x.dtype for x in (*op.inputs, *op.outputs)}
    if op.type == "Const" and tf.int64 in dtypes:
        value = tf.get_static_value(op.outputs[0])
        return bool((value != value.astype("int32")).any())
    if op.type in ("Const", "Cast") and tf.int64 not in dtypes:
        return False
    widens_uint32 = op.type == "Cast" and tf.uint32 in dtypes
    wide_integers = tf.uint64 in dtypes or (tf.int64 in dtypes and op.type in _OVERFLOWING)
    return widens_uint32 or wide_integers or bool(dtypes & {tf.float64, tf.complex128})


class Translation:
    """What is known of a concrete function before it is given arguments."""

    def __init__(self, concrete: Any) -> None:
        self.graph, self._captures = concrete.graph, concrete.captured_inputs
        if any(map(tf.is_symbolic_tensor, self._captures)):
            raise UsageError(
                "The TensorFlow function closes over a tensor of a graph that is being traced."
                "\n  Pass that tensor as an argument."
            )
        self.handles = [x for x in self._captures if x.dtype == tf.resource]
        ops = list(walk(self.graph))
        unknown = [op for op in ops if op.type not in RULES and op.type not in _HARMLESS]
        self.unknown_ops = sorted({op.type for op in unknown})
        self.effects = sorted({op.type for op in unknown if compat.is_stateful(op)})
        self.has_modules = any(op.type == "XlaCallModule" for op in ops)
        self._is_wide = any(map(_needs_x64, ops))

    def check(self) -> None:
        """Raise `Untranslatable` for what no arguments could make translatable."""
        if self.effects or not all(map(variables.holds_array, self.handles)):
            raise Untranslatable(", ".join(self.unknown_ops) or "a variable that JAX cannot hold")

    def function(self, fallback: Callable[..., Any] | None = None) -> Callable[..., list[Array]]:
        """`f(weights, inputs)`, with a weight for each of `handles`."""
        return with_own_gradients(self.graph, self._run, fallback)

    def _run(self, frame: Frame, weights: Sequence[Array], inputs: Sequence[Array]) -> list[Array]:
        is_wide = self._is_wide and not jax.enable_x64.value
        with (
            jax.enable_x64(True) if is_wide else contextlib.nullcontext(),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
        ):
            held = {
                variables.identity(handle): x.astype(canonical(variables.dtype_of(handle)))
                for handle, x in zip(self.handles, weights, strict=True)
            }
            arguments = [
                x.astype(canonical(tensor.dtype.as_numpy_dtype))
                for x, tensor in zip(inputs, self.graph.inputs)
            ]
            arguments += [
                held[variables.identity(x)] if x.dtype == tf.resource else x.numpy()
                for x in self._captures
            ]
            try:
                outputs = list(
                    map(to_jax, replace(frame, variables=held).call(self.graph, arguments))
                )
            except Refusal as refusal:
                raise Untranslatable(f"a result that {refusal.cause}") from None
        return [x.astype(canonical(x.dtype)) for x in outputs]
