"""From the IR to plain TensorFlow ops."""

from outjax.tf.emit import arithmetic, control, layers, structure
from outjax.tf.emit.writer import SUPPORT, emit_graph

__all__ = ["SUPPORT", "emit_graph"]

_RULE_MODULES = (arithmetic, control, layers, structure)
