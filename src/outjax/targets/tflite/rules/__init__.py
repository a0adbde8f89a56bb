"""The rules that write ops as LiteRT builtins. They list only the kernels that are exact."""

from outjax.targets.tflite.rules import (  # noqa: F401 - each module adds its rules to the table
    activations,
    arithmetic,
    caches,
    control,
    convolutions,
    images,
    indexing,
    products,
    quantized,
    reductions,
    rescaling,
    scans,
    shapes,
    workarounds,
)
from outjax.targets.tflite.rules.old_kernels import keep_to_old_kernels
from outjax.targets.tflite.rules.table import RULES

keep_to_old_kernels(RULES)

__all__ = ["RULES"]
