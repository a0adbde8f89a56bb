"""From a legal graph to kernels: what is fused, what is stored, and what is overwritten."""

from outjax.codegen.fusion import (
    blocks,
    caches,
    control,
    failures,
    fourier,
    indexing,
    products,
    quantized,
    reductions,
    solves,
)
from outjax.codegen.fusion.function import plan_kernels
from outjax.codegen.fusion.table import support_for

__all__ = ["plan_kernels", "support_for"]

_RULE_MODULES = (
    *(blocks, caches, control, failures, fourier, indexing, products, quantized, reductions),
    solves,
)
