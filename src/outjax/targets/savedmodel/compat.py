"""TensorFlow itself, and all access to its private parts."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from outjax.errors import require

tf: Any = require("tensorflow", "tensorflow")

Tensor: TypeAlias = Any
Operation: TypeAlias = Any
FuncGraph: TypeAlias = Any


def trace(function: Callable[..., Any], specs: Sequence[Any]) -> Any:
    """A concrete function, traced apart from any JAX trace that is under way."""
    import jax

    with jax.core.eval_context():
        return tf.function(function, autograph=False).get_concrete_function(*specs)


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """In a graph, lets Python's `if` and `while` take tensors in this function but not in ours."""
    from tensorflow.python.autograph.core import ag_ctx

    if tf.executing_eagerly():
        return function
    enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    return tf.__internal__.autograph.tf_convert(function, enabled, user_requested=True)


def eagerly() -> Any:
    """Leaves a graph that is being traced. Unlike `tf.init_scope`, it lets new tapes record."""
    return tf.__internal__.eager_context.eager_mode()


def is_saving_gradient() -> bool:
    """Whether `tf.saved_model.save` is tracing a custom gradient, as it does each that it finds."""
    from tensorflow.python.saved_model import save_context

    graph_name = getattr(tf.compat.v1.get_default_graph(), "name", None)
    return save_context.in_save_context() and graph_name == "internal_grad_fn"


def is_stateful(op: Operation) -> bool:
    return op._is_stateful


def called_graph(op: Operation, name: str) -> FuncGraph:
    """The body of a function that an op names in an attribute."""
    graph = op.graph
    while (function := graph._get_function(name)) is None:
        graph = graph.outer_graph
    return function.graph


def called_graphs(op: Operation) -> list[FuncGraph]:
    names = []
    for attr in op.op_def.attr:
        if attr.type in ("func", "list(func)"):
            names += [function.name for function in tf.nest.flatten(op.get_attr(attr.name))]
    return [called_graph(op, name) for name in names if name]


def run_eagerly(op: Operation, inputs: Sequence[Any]) -> list[Any]:
    """One op of a graph, on NumPy arrays."""
    from tensorflow.python.eager import context, execute

    attrs: list[Any] = []
    for attr in op.op_def.attr:
        value = op.get_attr(attr.name)
        if attr.type == "type":
            value = value.as_datatype_enum
        elif attr.type == "list(type)":
            value = [dtype.as_datatype_enum for dtype in value]
        attrs += [attr.name, value]
    with eagerly():
        tensors = [tf.constant(x, tensor.dtype) for x, tensor in zip(inputs, op.inputs)]
        name, count = op.type.encode(), len(op.outputs)
        return execute.execute(name, count, tensors, tuple(attrs), context.context())


def variable_spec(handle: Tensor) -> Any | None:
    """The dtype and shape held by a resource handle, if it is a variable's."""
    from tensorflow.python.ops import resource_variable_ops

    data = resource_variable_ops.get_eager_safe_handle_data(handle)
    if not data.is_set or len(data.shape_and_type) != 1:
        return None
    held = data.shape_and_type[0]
    return tf.TensorSpec(tf.TensorShape(held.shape), held.dtype)


def gradient_name(op: Operation) -> str | None:
    """The name under which an op's custom gradient is registered, if it has one."""
    try:
        return op.get_attr("_gradient_op_type").decode()
    except ValueError:
        return None


def custom_gradient(op: Operation) -> Callable[..., Any] | None:
    """An op's own custom gradient, or None if it was lost when the op was saved.

    Rules are registered under numbered names. A loaded op whose rule was not saved keeps its old
    name, which in this process may mean nothing, a closure over another graph, or another rule.
    """
    from tensorflow.python.framework import ops

    name = gradient_name(op) or ""
    try:
        rule = ops.gradient_registry.lookup(name)
    except LookupError:
        return None
    was_loaded = getattr(op.graph, "_output_names", None) is not None
    if not was_loaded or not name.startswith("CustomGradient-"):
        return rule
    # The loader registers a saved rule as a closure over a function of the op's own library.
    function = inspect.getclosurevars(rule).nonlocals.get("func")
    is_own = function is not None and op.graph._get_function(function.name) is not None
    return rule if is_own else None


def opaque(tensor: Tensor) -> Tensor:
    """The same value, through an op that Grappler neither removes nor looks behind."""
    copy = tf.raw_ops.Identity(input=tensor)
    copy.op._set_attr("_grappler_do_not_remove", tf.compat.v1.AttrValue(b=True))
    return copy
