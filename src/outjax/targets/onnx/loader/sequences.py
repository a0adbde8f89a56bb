"""Lists of tensors inside a graph, which PyTorch writes for `split`, `unbind` and `append`."""

import functools

from outjax.loading import shapes
from outjax.loading.graphs import ALL_OPERANDS, Rule
from outjax.loading.values import (
    Items,
    NeedsValue,
    Value,
    from_sizes,
    namespace,
    number,
    numbers,
    to_jax,
)
from outjax.targets.onnx.loader.table import RULES

_add = functools.partial(RULES.add, raw=ALL_OPERANDS)

RULES["SequenceEmpty"] = Rule(lambda *, dtype=1: Items(()))
RULES["SequenceConstruct"] = Rule(lambda *arrays: Items(arrays), raw=ALL_OPERANDS)
RULES["SequenceAt"] = Rule(lambda items, at: items.arrays[number(at)], raw=(0,), static=(1,))
RULES["SequenceLength"] = Rule(lambda items: from_sizes([len(items.arrays)])[0], raw=(0,))


@_add("SequenceInsert", static=(2,))
def _load_sequence_insert(items: Items, x: Value, position: Value = None) -> Items:
    at = len(items.arrays) if position is None else number(position)
    return Items((*items.arrays[:at], x, *items.arrays[at:]))


@_add("SequenceErase", static=(1,))
def _load_sequence_erase(items: Items, position: Value = None) -> Items:
    at = range(len(items.arrays))[-1 if position is None else number(position)]
    return Items(items.arrays[:at] + items.arrays[at + 1 :])


@_add("SplitToSequence", static=(1,))
def _load_split_to_sequence(
    x: Value, split: Value = None, *, axis: int = 0, keepdims: int = 1
) -> Items:
    if split is not None and split.ndim:
        return Items(tuple(shapes.split(x, numbers(split), axis)))
    size, each = x.shape[axis], 1 if split is None else number(split)
    count = (size + each - 1) // each
    if not isinstance(count, int):
        raise NeedsValue
    parts = shapes.split(x, [each] * (count - 1) + [size - each * (count - 1)], axis)
    return Items(tuple(y if keepdims or split is not None else y.squeeze(axis) for y in parts))


@_add("ConcatFromSequence")
def _load_concat_from_sequence(items: Items, *, axis: int, new_axis: int = 0) -> Value:
    xp = namespace(*items.arrays)
    arrays = items.arrays if xp.__name__ == "numpy" else list(map(to_jax, items.arrays))
    return (xp.stack if new_axis else xp.concatenate)(arrays, axis)
