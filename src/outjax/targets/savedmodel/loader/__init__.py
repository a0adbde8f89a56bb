"""From a TensorFlow graph to JAX."""

from outjax.targets.savedmodel.loader import arithmetic, control, layers, modules, structure
from outjax.targets.savedmodel.loader.function import Translation
from outjax.targets.savedmodel.loader.interpreter import Untranslatable

__all__ = ["Translation", "Untranslatable"]

_RULE_MODULES = (arithmetic, control, layers, modules, structure)
