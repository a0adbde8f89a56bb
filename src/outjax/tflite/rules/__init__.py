"""The rules that write ops as LiteRT builtins. They list only the kernels that are exact."""

from outjax.tflite.rules import (  # noqa: F401 - each module adds its rules to the table
    activations,
    arithmetic,
    control,
    convolutions,
    images,
    indexing,
    mended,
    products,
    reductions,
    scans,
    shapes,
)
from outjax.tflite.rules.table import rules

__all__ = ["rules"]
