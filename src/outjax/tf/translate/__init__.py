"""From a TensorFlow graph to JAX."""

from outjax.tf.translate import arithmetic, control, layers, structure
from outjax.tf.translate.function import Translation
from outjax.tf.translate.interpreter import Untranslatable

__all__ = ["Translation", "Untranslatable"]

_RULE_MODULES = (arithmetic, control, layers, structure)
