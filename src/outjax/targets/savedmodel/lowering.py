"""A jaxpr as a TensorFlow function whose gradient is JAX's."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from outjax.errors import OutjaxError, Problem, TraceError, UsageError
from outjax.frontend import import_jaxpr
from outjax.frontend.gradients import pull_back, replaced
from outjax.frontend.mistakes import faults_explained
from outjax.frontend.sources import source_of_error
from outjax.ir import Shape, sizes
from outjax.ir.types import is_float
from outjax.passes.pipeline import Backend, optimise, prepare
from outjax.passes.tune import FOR_INTERPRETERS
from outjax.targets.savedmodel import compat
from outjax.targets.savedmodel.compat import Tensor, tf
from outjax.targets.savedmodel.embedding import EMBEDS
from outjax.targets.savedmodel.rules import RULES, emit_graph
from outjax.targets.savedmodel.writer import bind_sizes, length_of, size_arithmetic, static_shape

NO_GRADIENT = "This function was saved without a gradient."
_DISABLED = "it was converted with with_gradient=False. Convert it with with_gradient=True."
_FIRST_ORDER_ONLY = "a SavedModel holds first-order gradients only."
BACKEND = Backend(RULES, FOR_INTERPRETERS, channels_last=True)


class Lowered:
    """A function of real arrays, ready to be called on tensors eagerly or in a graph."""

    @faults_explained()
    def __init__(self, jaxpr: Any, embeds: bool = False) -> None:
        self._jaxpr, self._embeds = jaxpr, embeds
        token = EMBEDS.set(embeds)
        try:
            self.optimised = optimise(import_jaxpr(jaxpr))
        finally:
            EMBEDS.reset(token)
        self.graph = prepare(self.optimised, BACKEND)
        self._float_inputs = [i for i, x in enumerate(jaxpr.in_avals) if _is_float(x)]
        self._float_outputs = [i for i, x in enumerate(jaxpr.out_avals) if _is_float(x)]
        self.gradient_failure: OutjaxError | None = None  # met while saving

    @functools.cached_property
    def vjp(self) -> "Lowered":
        """From the inputs and a cotangent for each float output, to one for each float input."""
        backward = pull_back(jaxpr_as_fun(self._jaxpr), self._float_inputs, self._float_outputs)
        avals = [*self._jaxpr.in_avals, *(self._jaxpr.out_avals[i] for i in self._float_outputs)]
        with jax.core.eval_context():
            try:
                jaxpr = jax.make_jaxpr(backward)(
                    *(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals)
                )
            except OutjaxError:
                raise
            except Exception as error:
                cause = str(error).strip().partition("\n")[0][:400]
                problem = Problem(f"JAX cannot differentiate it: {cause}", source_of_error(error))
                raise TraceError(str(problem)) from error
            return Lowered(jaxpr, self._embeds)

    @functools.cached_property
    def _compiled(self) -> Callable[..., list[Tensor]]:
        specs = [tf.TensorSpec(static_shape(x.shape), x.dtype) for x in self.graph.inputs]
        return compat.trace(lambda *tensors: emit_graph(self.graph, tensors), specs)

    def _values(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if tf.executing_eagerly():
            return list(self._compiled(*map(tf.stop_gradient, tensors)) or [])
        return emit_graph(self.graph, tensors)

    def __call__(self, tensors: Sequence[Tensor], *, with_gradient: bool = True) -> list[Tensor]:
        if with_gradient:
            return self._with_rule(tensors, self._gradients)
        return self._without_gradient(tensors, _DISABLED)

    def _without_gradient(self, tensors: Sequence[Tensor], reason: str) -> list[Tensor]:
        if tf.executing_eagerly():

            def refuse(*_: Any) -> list[Tensor]:
                raise LookupError(f"Gradient explicitly disabled: {reason}")

            return self._with_rule(tensors, refuse)
        outputs = self._values(tensors)
        floats = [outputs[index] for index in self._float_outputs]
        guarded = [tf.raw_ops.PreventGradient(input=y, message=reason) for y in floats]
        return replaced(outputs, self._float_outputs, guarded)

    def _with_rule(self, tensors: Sequence[Tensor], rule: Callable[..., Any]) -> list[Tensor]:
        if not self._float_inputs or not self._float_outputs:
            return self._values(tensors)
        # A saved rule can refer to the results of ops, but not to every kind of argument.
        inputs = [tf.identity(x) for x in tensors]
        outputs: list[Tensor] = []

        @tf.custom_gradient
        def of_floats(*floats: Tensor) -> tuple[list[Tensor], Callable[..., Any]]:
            outputs[:] = self._values(replaced(inputs, self._float_inputs, floats))
            results = [outputs[index] for index in self._float_outputs]
            # Saving traces the rule under AutoGraph, which would rewrite the user's JAX code.
            return results, tf.autograph.experimental.do_not_convert(backward)

        def backward(*cotangents: Tensor, **read: Any) -> Any:
            """The variables that an embedded graph reads get no gradient, as JAX gives none."""
            gradients = rule(inputs, cotangents)
            return (gradients, [None] * len(read["variables"])) if read else gradients

        floats = of_floats(*(inputs[index] for index in self._float_inputs))
        return replaced(outputs, self._float_outputs, floats)

    def _gradients(self, inputs: Sequence[Tensor], cotangents: Sequence[Tensor]) -> list[Tensor]:
        tensors = [*inputs, *map(tf.convert_to_tensor, cotangents)]
        if not compat.is_saving_gradient():
            return self.vjp(tensors)
        try:
            return self.vjp._without_gradient(tensors, _FIRST_ORDER_ONLY)
        except OutjaxError as error:
            # The values are worth saving, so the failure waits for whoever asks for a gradient.
            self.gradient_failure = error
            tf.raw_ops.Assert(condition=False, data=[f"{NO_GRADIENT} {error}"])
            return [inputs[index] * np.nan for index in self._float_inputs]


def _is_float(aval: Any) -> bool:
    return isinstance(aval.dtype, np.dtype) and is_float(aval.dtype)


def check_sizes(
    shapes: Sequence[Shape], constraints: Sequence[str], tensors: Sequence[Tensor]
) -> None:
    """Hold tensors to the relations between free sizes: now if they are known, else when run."""
    variables = bind_sizes(shapes, tensors)
    spelled = ", ".join(f"[{', '.join(map(str, shape))}]" for shape in shapes if shape)

    def require(holds: Any, what: str) -> None:
        message = f"The inputs' shapes do not fit {spelled}: they need {what}."
        if tf.is_tensor(holds):
            tf.raw_ops.Assert(condition=holds, data=[message, *map(tf.shape, tensors)])
        elif not holds:
            raise UsageError(f"{message} They are {', '.join(str(x.shape) for x in tensors)}.")

    if unknown := sizes.variables_in(tuple(shapes)) - variables.keys():
        raise UsageError(f"Cannot tell {', '.join(sorted(unknown))} from the shapes {spelled}.")
    for rule in sizes.requirements(shapes, constraints, [f"input {n}" for n in range(len(shapes))]):
        left, right = (
            length_of(tensors[side.array], side.axis)
            if isinstance(side, sizes.Axis)
            else sizes.compute(side, variables, size_arithmetic)
            for side in (rule.left, rule.right)
        )
        # Whether a size is at least 1 is not worth an op.
        if not (rule.is_implied and tf.is_tensor(left)):
            require(sizes.COMPARISONS[rule.relation](left, right), rule.text)
