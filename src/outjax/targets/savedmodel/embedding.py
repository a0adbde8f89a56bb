"""A TensorFlow graph in place of the callback that runs it, where `convert` meets `call_tf`."""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

from outjax.frontend.importer import Importer
from outjax.ir import Node, Op
from outjax.ir.types import is_complex
from outjax.targets.savedmodel.compat import Tensor, tf
from outjax.targets.savedmodel.writer import RULES, Writer

# Off for an export, whose file may go to any runtime and is checked against JAX.
EMBEDS = contextvars.ContextVar("embeds", default=False)

_tensorflow_call = Op(
    "tensorflow_call",
    compute=lambda *arrays, in_jax, **_: in_jax(*arrays),
    infer=lambda *_, types, **__: list(types),
)


@RULES.emits(_tensorflow_call)
def _emit_tensorflow_call(out: Writer, node: Node) -> list[Tensor]:
    results = node.attrs["in_tensorflow"](*out.operands(node))
    return [tf.cast(y, type.dtype) for y, type in zip(results, node.attrs["types"], strict=True)]


def embedded(
    in_jax: Callable[..., Any],
    in_tensorflow: Callable[..., Sequence[Tensor]],
    b: Importer,
    operands: Sequence[Node],
) -> list[Node] | None:
    """The results of a callback that has no effects, or None if it must be refused."""
    values = (*b.eqn.invars, *b.eqn.outvars)
    if not EMBEDS.get() or any(is_complex(x.aval.dtype) for x in values):
        return None
    functions = {"in_jax": in_jax, "in_tensorflow": in_tensorflow}
    return b.parts(b(_tensorflow_call, *operands, **functions, types=tuple(b.results)))
