"""Attention as ONNX's own operator, which is fastest when it also does the transposes."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from outjax import ops
from outjax.frontend import expand
from outjax.ir import Builder, Node
from outjax.ir.sizes import is_static
from outjax.ir.types import F16, F32
from outjax.ops.declare import core_op
from outjax.ops.products import SWALLOWING_FILL, score_offsets
from outjax.passes.legalise.support import dtypes, requires
from outjax.passes.matching import reorders, reshaped, splat, transposed
from outjax.targets.onnx.rules.table import SINCE_OPSET
from outjax.targets.onnx.writer import Writer

_SWAP_HEADS = (0, 2, 1, 3)
# The kernel gives zeros for a row masked with the lowest float, where JAX gives the mean.
_LOWEST_OFFSETS = {F32: -3e38, F16: -6e4}


def _result(q: Any, k: Any, v: Any, *_: Any, heads: tuple[int, int], **__: Any) -> Any:
    depth = v.shape[-1] if q.rank == 4 else v.shape[-1] // heads[1] * heads[0]
    return q.with_shape((*q.shape[:-1], depth))


@core_op(_result)
def onnx_attention(*operands: Array, heads: tuple[int, int], scale: float, causal: bool) -> Array:
    """`q`, `k`, `v` as for `attention` or as `[batch, length, heads * depth]`; any offsets."""
    q, k, v, bias = (*operands, jnp.zeros((), operands[0].dtype))[:4]
    is_packed = q.ndim == 3
    if is_packed:
        counts = (heads[0], heads[1], heads[1])
        q, k, v = (x.reshape(*x.shape[:2], n, -1).swapaxes(1, 2) for x, n in zip((q, k, v), counts))
    y = ops.attention(q, k, v, bias, True, scale=scale, fill=-jnp.inf, causal=causal)
    return y.swapaxes(1, 2).reshape(q.shape[0], q.shape[2], -1) if is_packed else y


def _offsets(
    bias: Array, mask: Array, *, square: tuple, fill: float, causal: bool, biased: bool
) -> Array:
    lowest = _LOWEST_OFFSETS[bias.dtype]
    if not biased and fill > -math.inf:
        offsets, _ = score_offsets(bias, mask, square, max(fill, lowest), causal)
    else:
        offsets, _ = score_offsets(bias, mask, square, fill, causal)
        # Halving the lowest ones keeps them apart from each other, and from -inf.
        offsets = jnp.atleast_1d(jnp.maximum(offsets, offsets * 0.5 + lowest / 30))
        # A row of nothing but -inf is NaN in JAX, and -inf times 0 makes it so here.
        offsets = jnp.maximum(offsets, lowest) + offsets.max(-1, keepdims=True) * 0
    return jnp.broadcast_to(offsets, offsets.shape[:-2] + square)


def _fits_kernel(node: Node) -> bool:
    is_masked = node.attrs["causal"] or splat(node.inputs[4]) is not True
    fixed = is_static(size for x in node.inputs[:3] for size in x.shape[1::2])
    return fixed and (node.attrs["fill"] <= SWALLOWING_FILL or not is_masked)


@SINCE_OPSET[23].rewrites(
    ops.attention, when=dtypes(F16, F32) & requires("fixed heads", _fits_kernel)
)
def _rewrite_attention(b: Builder, node: Node) -> Node:
    q, k, v, bias, mask = node.inputs
    square, causal = (q.shape[2], k.shape[2]), node.attrs["causal"]
    offsets = []
    if splat(bias) != 0 or splat(mask) is not True or (causal and square[0] != square[1]):
        how = {"fill": node.attrs["fill"], "causal": causal, "biased": splat(bias) != 0}
        offsets = expand(b, _offsets, bias, mask, square=square, **how)
    attrs = {
        "heads": (q.shape[1], k.shape[1]),
        "scale": node.attrs["scale"],
        "causal": causal and not offsets,
    }
    if k.op is not ops.transpose and reorders(k.shape, _SWAP_HEADS):
        return b(onnx_attention, q, k, v, *offsets, **attrs)
    swapped = [transposed(b, x, _SWAP_HEADS) for x in (q, k, v)]
    packed = [reshaped(b, x, (*x.shape[:2], x.shape[2] * x.shape[3])) for x in swapped]
    y = b(onnx_attention, *packed, *offsets, **attrs)
    return transposed(b, reshaped(b, y, [node.shape[axis] for axis in _SWAP_HEADS]), _SWAP_HEADS)


@SINCE_OPSET[23].emits(onnx_attention)
def _emit_onnx_attention(out: Writer, node: Node) -> str:
    attrs = node.attrs
    heads = dict(zip(("q_num_heads", "kv_num_heads"), attrs["heads"])) if node.rank == 3 else {}
    return out(
        "Attention", *node.inputs, scale=attrs["scale"], is_causal=int(attrs["causal"]), **heads
    )
