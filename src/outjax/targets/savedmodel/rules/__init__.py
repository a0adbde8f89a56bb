"""From the IR to plain TensorFlow ops."""

from outjax.targets.savedmodel.rules import arithmetic, control, layers, structure
from outjax.targets.savedmodel.writer import RULES, emit_graph

__all__ = ["RULES", "emit_graph"]

_RULE_MODULES = (arithmetic, control, layers, structure)
