"""TensorFlow's custom gradients, as JAX's. Every other op is differentiated by JAX itself."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from outjax.errors import OutjaxError, UnsupportedOpError
from outjax.loading.values import Value, is_float, to_jax
from outjax.targets.savedmodel import compat, variables
from outjax.targets.savedmodel.compat import FuncGraph, Operation, Tensor, tf
from outjax.targets.savedmodel.loader.interpreter import Frame, Untranslatable, attribute, walk

_UNSAVED = (
    "This TensorFlow function was loaded without its custom gradient, so it cannot be"
    " differentiated.\n  A SavedModel holds first-order gradients only, and those only if saved"
    " with tf.saved_model.SaveOptions(experimental_custom_gradients=True)."
)

# From residuals and a cotangent for each result to one for each input.
Backward = Callable[[list[Array], list[Array]], list[Array]]


def has_own_gradient(op: Operation) -> bool:
    return op.type == "PreventGradient" or compat.gradient_name(op) is not None


def require_saved_gradients(graph: FuncGraph) -> None:
    for op in walk(graph):
        if compat.gradient_name(op) and compat.custom_gradient(op) is None:
            raise OutjaxError(_UNSAVED)


def prevented(reason: str) -> OutjaxError:
    return OutjaxError(f"This TensorFlow function has no gradient: {reason}")


def _is_differentiable(value: Value) -> bool:
    return isinstance(value, Array) and (is_float(value.dtype) or value.dtype.kind == "c")


def attach_gradient(
    frame: Frame, op: Operation, inputs: list[Value], results: list[Value]
) -> list[Value]:
    if not has_own_gradient(op) or not any(map(_is_differentiable, inputs)):
        return results
    try:
        if op.type == "PreventGradient":
            raise prevented(attribute(op, "message") or "it passes through PreventGradient.")
        return _with_rule(frame, op, inputs, results)
    except OutjaxError as error:
        # Raised only if a cotangent arrives: an enclosing rule may stand in for this one.
        failure = error

        def fail(*_: Any) -> NoReturn:
            raise failure

        return _with_backward(fail, list(filter(_is_differentiable, inputs)), results, [])


def _with_rule(
    frame: Frame, op: Operation, inputs: list[Value], results: list[Value]
) -> list[Value]:
    rule = compat.custom_gradient(op)
    if rule is None:
        raise OutjaxError(_UNSAVED)
    reached: list[int] = []

    def flat_rule(*cotangents: Tensor) -> list[Tensor]:
        gradients = rule(op, *cotangents)
        gradients = gradients if isinstance(gradients, list | tuple) else [gradients]
        reached[:] = [
            index
            for index, (gradient, x) in enumerate(zip(gradients, inputs))
            if gradient is not None and _is_differentiable(x)
        ]
        return [tf.convert_to_tensor(gradients[index]) for index in reached]

    traced = compat.trace(flat_rule, [tf.TensorSpec(x.shape, x.dtype) for x in op.outputs])
    captures = [_captured(frame, tensor) for tensor in traced.captured_inputs]
    residuals = [x for x in captures if isinstance(x, Array)]
    # The backward pass runs after this trace has ended, so it must hold none of its arrays.
    known = [None if isinstance(x, Array) else x for x in captures]
    types = [(inputs[index].shape, inputs[index].dtype) for index in reached]

    def run(outer: Frame, residuals: list[Array], cotangents: list[Array]) -> list[Array]:
        rest = iter(residuals)
        # TensorFlow's complex gradients are the conjugates of JAX's.
        arguments = [x.conj() for x in cotangents]
        arguments += [next(rest) if x is None else x for x in known]
        gradients = map(to_jax, outer.call(traced.graph, arguments))
        return [
            x.conj().reshape(shape).astype(dtype) for x, (shape, dtype) in zip(gradients, types)
        ]

    backward = jax.jit(with_own_gradients(traced.graph, run))
    # Traced now, while the caller can still turn to TensorFlow for what has no translation.
    jax.eval_shape(backward, residuals, list(map(to_jax, results)))
    return _with_backward(backward, [inputs[index] for index in reached], results, residuals)


def _captured(frame: Frame, tensor: Tensor) -> Value:
    """A value that a gradient rule closes over."""
    if not tf.is_symbolic_tensor(tensor):
        if tensor.dtype != tf.resource:
            return tensor.numpy()
        known = frame.variables.get(variables.identity(tensor))
        return variables.read([tensor])[0] if known is None else known
    if tensor.graph is frame.graph:
        return frame.value(tensor)
    if frame.caller is None:
        raise OutjaxError("A custom gradient closes over a tensor of another TensorFlow graph.")
    # On a copy, since what is computed inside a loop's trace must not be kept outside it.
    return _captured(replace(frame.caller, values=dict(frame.caller.values)), tensor)


def _with_backward(
    backward: Backward, inputs: list[Array], results: Sequence[Value], residuals: list[Array]
) -> list[Value]:
    """`results`, whose only way to `inputs` is through `backward`."""

    @jax.custom_vjp
    def attached(inputs: list[Array], results: list[Array], residuals: list[Array]) -> list[Array]:
        return results

    def forward(*wrapped: Any) -> tuple[list[Array], list[Array]]:
        inputs, results, residuals = ([x.value for x in group] for group in wrapped)
        return attached(inputs, results, residuals), residuals

    def transpose(residuals: list[Array], cotangents: list[Any]) -> tuple[Any, None, None]:
        if all(isinstance(x, SymbolicZero) for x in cotangents):
            return None, None, None
        arrays = [
            jnp.zeros(*type) if isinstance(x, SymbolicZero) or x.dtype == jax.dtypes.float0 else x
            for x, type in zip(cotangents, types)
        ]
        return backward(residuals, arrays), None, None

    attached.defvjp(forward, transpose, symbolic_zeros=True)
    arrays = [lax.stop_gradient(to_jax(x)) for x in results]
    types = [(x.shape, x.dtype) for x in arrays]
    outputs = attached(inputs, arrays, residuals)
    return [y if _is_differentiable(y) else x for x, y in zip(results, outputs)]


def with_own_gradients(
    graph: FuncGraph, run: Callable[..., list[Array]], fallback: Callable[..., Any] | None = None
) -> Callable[..., list[Array]]:
    """`run(frame, *trees)`, whose graph's gradient rules are traced once it is differentiated.

    `fallback(error, *trees)` is differentiated instead if a rule has no translation.
    """
    plain = functools.partial(run, Frame(graph, {}, {}, None))
    if not any(map(has_own_gradient, walk(graph))):
        return plain
    ruled = functools.partial(run, Frame(graph, {}, {}, attach_gradient))

    def differentiate(primals: Any, tangents: Any) -> Any:
        try:
            return _jvp_of_perturbed(ruled, primals, tangents)
        except Untranslatable as error:
            if fallback is None:
                raise UnsupportedOpError(
                    f"A custom gradient uses {error}, which has no translation."
                ) from None
            return _jvp_of_perturbed(functools.partial(fallback, error), primals, tangents)

    function = jax.custom_jvp(lambda *trees: plain(*trees))
    function.defjvp(differentiate, symbolic_zeros=True)
    return function


def _jvp_of_perturbed(function: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    leaves, tree = jax.tree.flatten(primals)
    perturbed = {
        index: tangent
        for index, tangent in enumerate(jax.tree.leaves(tangents))
        if not isinstance(tangent, SymbolicZero)
    }

    def of_perturbed(changed: dict[int, Array]) -> Any:
        return function(
            *jax.tree.unflatten(tree, [changed.get(i, x) for i, x in enumerate(leaves)])
        )

    return jax.jvp(of_perturbed, [{index: leaves[index] for index in perturbed}], [perturbed])
