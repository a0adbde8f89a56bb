"""Mixtures of experts: products with matrices that are gathered from a few, one for each token."""

from outjax import ops
from outjax.ir import CONSTANT, Builder, Node, Rewrites
from outjax.ir.sizes import estimated_size
from outjax.ir.types import I32, is_float
from outjax.ops.products import split_spec
from outjax.passes.contractions import Term, only, without
from outjax.passes.matching import is_plain_gather, is_unit_reshape, reshaped

RULES = Rewrites()
# In rows of a large product: the cost of gathering a matrix to use it once, and of reading one.
_GATHERING, _READING = 16, 5


def _table_and_choices(b: Builder, weights: Node) -> tuple[Node, Node] | None:
    """The stack of matrices that `weights` come from, and the position of each in it."""
    gather = weights.inputs[0] if is_unit_reshape(weights) else weights
    if not is_plain_gather(gather):
        return None
    table, indices = gather.inputs[:2]
    leading = weights.rank - table.rank + 1
    if table.op is not CONSTANT or table.rank < 3 or gather.attrs["axis"] != 0:
        return None
    if leading < 0 or weights.shape[leading:] != table.shape[1:]:
        return None
    if gather.op is ops.take:
        indices = b.remake(
            gather, b(ops.iota, length=table.shape[0], dtype=I32), indices, b.constant(0, I32)
        )
    return table, reshaped(b, indices, weights.shape[:leading])


@RULES.on(ops.einsum)
def _multiply_by_every_expert(b: Builder, node: Node) -> Node | None:
    """And gather the results, which are far smaller than the matrices."""
    *terms, result = split_spec(node.attrs["spec"])
    for side in (0, 1) if is_float(node.dtype) else ():
        if found := _table_and_choices(b, node.inputs[side]):
            (table, indices), labels = found, terms[side]
            x = Term(node.inputs[1 - side], terms[1 - side])
            experts = Term(table, "*" + labels[indices.rank :])
            return _chosen_products(b, x, experts, Term(indices, labels[: indices.rank]), result)
    return None


def _chosen_products(b: Builder, x: Term, experts: Term, choices: Term, result: str) -> Node | None:
    rows, summed = without(x.labels, experts.labels), only(experts.labels, x.labels)
    columns = without(experts.labels[1:], summed)
    if not summed or only(summed, result) or without(columns, result):
        return None
    lengths = x.lengths | experts.lengths | choices.lengths
    all_experts = lengths["*"] * (estimated_size([lengths[n] for n in rows]) + _READING)
    if all_experts > _GATHERING * estimated_size(choices.node.shape):
        return None
    products = b(
        ops.matmul, x.permuted(b, "", rows, summed), experts.permuted(b, "*", summed, columns)
    )
    count, places = products.shape[1], rows + without(choices.labels, rows)
    own_row = Term(
        reshaped(b, b(ops.iota, length=count, dtype=I32), [lengths[n] for n in rows]), rows
    )
    first_row = b(ops.mul, choices.permuted(b, *places), b(ops.free_size, value=count, dtype=I32))
    flat = reshaped(b, products, [lengths["*"] * count, *(lengths[n] for n in columns)])
    chosen = b(ops.lookup, flat, b(ops.add, first_row, own_row.permuted(b, *places)), axis=0)
    kept = only(places + columns, result)
    if mixed := tuple(axis for axis, n in enumerate(places) if n not in result):
        chosen = b(ops.reduce_sum, chosen, axes=mixed)
    return Term(reshaped(b, chosen, [lengths[n] for n in kept]), kept).permuted(b, *result)
