"""Gathers and scatters. LiteRT's scatters start from a fixed value, so the operand joins later."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax import ops
from outjax.ir import CONSTANT, Builder, Dim, Node, Type
from outjax.ir.sizes import is_symbolic
from outjax.ir.types import F32, I32, I64
from outjax.ops.declare import core_op
from outjax.passes.legalise.substitutes import before_wrapping
from outjax.passes.legalise.support import combines, dtypes, requires
from outjax.passes.matching import splat
from outjax.targets.tflite.model import Tensor
from outjax.targets.tflite.rules.table import COPIED, RULES, emit_as, is_for_cpu
from outjax.targets.tflite.rules.weights import as_float32, weights_of
from outjax.targets.tflite.writer import Operand, Writer

_wide_rows = requires("several axes", lambda node: node.rank > 1)

emit_as({ops.gather_nd: "GATHER_ND"}, dtypes(*COPIED))


def _run_length(indices: Node, length: Dim) -> int:
    """The length of the aligned runs that constant indices come in, as a signal's frames do."""
    if indices.op is not CONSTANT or is_symbolic(length):
        return 1
    flat = indices.array.ravel()
    breaks = np.flatnonzero(np.diff(flat) != 1) + 1
    return int(np.gcd.reduce([length, flat.size, flat[0], *breaks, *flat[breaks]]))


@RULES.emits(ops.lookup, when=dtypes(*COPIED))
def _emit_lookup(out: Writer, node: Node) -> Tensor:
    (x, indices), axis = node.inputs, node.attrs["axis"]
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    run = 1 if after else _run_length(indices, length)
    weights = weights_of(x) if x.op is ops.convert else None
    table = out.tensor(x) if weights is None else as_float32(out, weights)
    if is_for_cpu(out) and (plain := before_wrapping(node)):
        wrapped = out.elementwise("FLOOR_MOD", plain, length)
        return out.builtin("GATHER", [table, wrapped], node.type, axis=axis)
    if run == 1 or weights is not None:
        return out.builtin("GATHER", [table, indices], node.type, axis=axis)
    # The kernel makes one copy for each index, so a run becomes a row.
    rows = indices.array.ravel()[::run] // run
    table, found = out.reshape(table, (*before, length // run, run)), (*before, rows.size, run)
    gathered = out.builtin("GATHER", [table, rows], node.type.with_shape(found), axis=axis)
    return out.reshape(gathered, node.shape)


def _segmented(updates: Type, rows: Type, *, length: Dim, combine: str) -> Type:
    return updates.with_shape((length, *updates.shape[1:]))


@core_op(_segmented, controls=(1,))
def segments(updates: Array, rows: Array, *, length: Dim, combine: str) -> Array:
    """Combines by "add", "multiply" or "max", which starts finite and may skip NaN."""
    least = (jnp.finfo if updates.dtype == F32 else jnp.iinfo)(updates.dtype).min
    start = {"add": 0, "multiply": 1, "max": least}[combine]
    starts = jnp.full((length, *updates.shape[1:]), start, updates.dtype)
    return ops.scatter_rows.compute(starts, rows, updates, combine=combine)


@RULES.emits(segments, when=dtypes(I64) & combines("add"))
@RULES.emits(segments, when=dtypes(F32, I32) & combines("add") & _wide_rows)
def _emit_segments_by_scatter(out: Writer, node: Node) -> Tensor:
    updates, rows = node.inputs
    operands: list[Operand] = [out.reshape(rows, (rows.size, 1)), updates, out.sizes(node.shape)]
    return out.builtin("SCATTER_ND", operands, node.type)


@RULES.emits(segments, when=dtypes(F32, I32))
def _emit_segments(out: Writer, node: Node) -> Tensor:
    kind = {"add": "SUM", "multiply": "PROD", "max": "MAX"}[node.attrs["combine"]]
    operands: list[Operand] = [*node.inputs, out.size(node.attrs["length"])]
    return out.builtin(f"UNSORTED_SEGMENT_{kind}", operands, node.type)


@RULES.lowers(ops.scatter_rows, when=combines("set"))
def _lower_scatter_rows(x: Array, rows: Array, updates: Array, *, combine: str) -> Array:
    if rows.shape[0] == 1:
        return ops.dynamic_update_slice(x, updates, rows[0], *[jnp.int32(0)] * (x.ndim - 1))
    last = segments(lax.iota(I32, rows.shape[0]), rows, length=x.shape[0], combine="max")
    is_set = lax.expand_dims(last >= 0, range(1, x.ndim))
    return jnp.where(is_set, ops.lookup(updates, jnp.maximum(last, 0), axis=0), x)


def _largest_by_row(x: Array, rows: Array, updates: Array) -> Array:
    largest = segments(updates, rows, length=x.shape[0], combine="max")
    if x.dtype == F32:
        # One sum tells the rows that hold NaN, and those with nothing above minus infinity.
        marks = jnp.where(updates == updates, (updates > -jnp.inf).astype(F32), updates)
        above = segments(marks, rows, length=x.shape[0], combine="add")
        largest = jnp.where(above > 0, largest, above - jnp.inf)
    return jnp.maximum(x, largest)


@RULES.lowers(ops.scatter_rows, when=dtypes(F32, I32) & combines("min", "max"))
def _lower_scatter_extreme(x: Array, rows: Array, updates: Array, *, combine: str) -> Array:
    if combine == "max":
        return _largest_by_row(x, rows, updates)
    flip = jnp.negative if x.dtype == F32 else jnp.invert
    return flip(_largest_by_row(flip(x), rows, flip(updates)))


@RULES.rewrites(ops.scatter_rows, when=dtypes(F32, I32) & combines("add", "multiply"))
@RULES.rewrites(ops.scatter_rows, when=dtypes(I64) & combines("add"))
def _scatter_as_segments(builder: Builder, node: Node) -> Node:
    x, rows, updates = node.inputs
    combine = node.attrs["combine"]
    combined = builder(segments, updates, rows, length=x.shape[0], combine=combine)
    if combine == "add" and splat(x) == 0:
        return combined
    return builder(ops.add if combine == "add" else ops.mul, x, combined)
