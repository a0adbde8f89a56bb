"""Rewriting a quantised graph to compute with real numbers, through which gradients can pass.

Stored integers become packed weights. What is quantised and then dequantised is rounded in
place, and whatever only moved it in between moves the real numbers instead.
"""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto

from outjax.loading.graphs import ALL_OPERANDS, SAME, Graph, Key, Rule, Step
from outjax.loading.quantised import (
    KERNELS,
    Packed,
    dequantize,
    per_element,
    snapped,
    straight_through,
)
from outjax.loading.values import Value, blaming, is_float
from outjax.targets.onnx.loader.quantised import real_type
from outjax.targets.onnx.loader.quantised_layers import SPELLED_OUT, Derived, Steps
from outjax.targets.onnx.loader.table import RULES

# Operators that only choose among the elements of these operands.
_MOVING = {
    **dict.fromkeys(("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Gather"), (0,)),
    **dict.fromkeys(("Slice", "Split", "Expand", "Tile", "DepthToSpace", "SpaceToDepth"), (0,)),
    **dict.fromkeys(("MaxPool", "com.microsoft.NhwcMaxPool", "GatherElements", "GatherND"), (0,)),
    "Concat": ALL_OPERANDS,
    "Max": ALL_OPERANDS,
    "Min": ALL_OPERANDS,
    "Where": (1, 2),
}
# On integers these round, or fill with the integer 0, so real numbers give only their derivative.
_NEARLY_MOVING = ("Resize", "Upsample", "Pad", "Cast")
_PRODUCTS = {"MatMulInteger": ("MatMul", -2, -1), "ConvInteger": ("Conv", 1, 0)}


def stored_name(key: Key) -> str:
    return stored_name(key.source) if isinstance(key, Derived) else str(key)


def _is(step: Step | None, *operators: str) -> bool:
    return step is not None and any(step.rule.function is RULES[x].function for x in operators)


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self.out = Steps(dict(graph.constants))
        self._producers: dict[Key, Step] = {}
        self._known: dict[Any, Key] = {}
        self._one = self.out.folded(lambda: np.ones((), np.float32))

    def add(self, step: Step) -> None:
        out = self.out
        out.origin = step
        with blaming(step.label):
            if step.rule.function in SPELLED_OUT:
                start = len(out.done)
                results = step.rule.function(out, *step.inputs, **step.attributes)
                spelled, out.done[start:] = out.done[start:], []
                names = dict(
                    zip(results if isinstance(results, tuple) else [results], step.outputs)
                )
                for part in spelled:
                    self.add(replace(part, outputs=tuple(names.get(y, y) for y in part.outputs)))
                return
            real = self._rewritten(step)
        if real is not None:
            step = replace(step, rule=SAME, inputs=(real,), attributes={})
        out.done.append(step)
        self._producers.update(dict.fromkeys(step.outputs, step))

    def _rewritten(self, step: Step) -> Key:
        if _is(step, "DequantizeLinear"):
            return self._real(*(*step.inputs, None)[:3], **step.attributes)
        if self._widens_product(step):
            return self._sum_of_products(step.inputs[0])
        return self._scaled_product(*step.inputs) if _is(step, "Mul") else None

    def _identity(self, key: Key) -> Any:
        """Files repeat a scale under other names."""
        stored: Value = self.out.constants.get(key)
        is_scalar = isinstance(stored, np.ndarray) and stored.size == 1
        return (stored.dtype, stored.item()) if is_scalar else key

    def _real(self, x: Key, scale: Key, zero: Key, **options: int) -> Key:
        call = (x, self._identity(scale), self._identity(zero), *sorted(options.items()))
        if call not in self._known:
            self._known[call] = self._dequantised(x, scale, zero, options)
        return self._known[call]

    def _dequantised(self, x: Key, scale: Key, zero: Key, options: dict[str, int]) -> Key:
        out, source = self.out, self._producers.get(x)
        if out.are_constant(x, scale, zero):
            return out.folded(functools.partial(_packed, **options), x, scale, zero)
        exact = out("DequantizeLinear", x, scale, zero, **options)
        if source is None:
            return exact
        if _is(source, "QuantizeLinear", "DynamicQuantizeLinear") and x == source.outputs[0]:
            own = source.outputs[1:] or (*source.inputs, None)[1:3]
            layouts = {"own": _layout(**source.attributes), "layout": _layout(**options)}
            is_plain = _is(source, "DynamicQuantizeLinear") and (scale, zero) == own
            function = functools.partial(_passing_gradients, **layouts, is_dynamic=is_plain)
            rule = Rule(function, untrained=(2, 3, 4, 5))
            return out(rule, exact, source.inputs[0], x, *own, scale)
        if not self._is_per_tensor(scale):
            return exact
        if _is(source, *_NEARLY_MOVING):
            real = self._real(source.inputs[0], scale, zero, **options)
            rest = (*source.inputs[1:2], None, *source.inputs[3:]) if _is(source, "Pad") else None
            near = (
                real
                if _is(source, "Cast")
                else self._again(source, x, real, *rest or source.inputs[1:])
            )
            return out(Rule(straight_through), exact, near)
        for operator, positions in _MOVING.items():
            if _is(source, operator) and (x == source.outputs[0] or operator == "Split"):
                inputs = [
                    self._real(key, scale, zero, **options) if n in positions else key
                    for n, key in enumerate(source.inputs)
                ]
                return self._again(source, x, *inputs)
        return exact

    def _is_per_tensor(self, scale: Key) -> bool:
        is_scalar = isinstance(self._identity(scale), tuple)
        return is_scalar or _is(self._producers.get(scale), "DynamicQuantizeLinear")

    def _again(self, step: Step, wanted: Key, *inputs: Key) -> Key:
        """One of a step's results, for other operands."""
        outputs = tuple(key and Derived() for key in step.outputs)
        self.out.done.append(replace(step, inputs=inputs, outputs=outputs))
        return outputs[step.outputs.index(wanted)]

    def _widens_product(self, step: Step | None) -> bool:
        if step is None or not _is(step, "Cast") or step.attributes.get("to") != TensorProto.FLOAT:
            return False
        source = self._producers.get(step.inputs[0])
        terms = (
            map(self._producers.get, source.inputs) if source and _is(source, "Add") else [source]
        )
        return any(_is(term, *_PRODUCTS) for term in terms)

    def _sum_of_products(self, x: Key) -> Key:
        source = self._producers.get(x)
        if source and _is(source, *_PRODUCTS):
            key = self._product(source, self._one, self._one)
            self._producers[key] = source
            return key
        if source and _is(source, "Add"):
            return self.out("Add", *map(self._sum_of_products, source.inputs))
        return self.out("Cast", x, to=TensorProto.FLOAT)

    def _product(self, step: Step, *scales: Key) -> Key:
        [(operator, *axes)] = (entry for name, entry in _PRODUCTS.items() if _is(step, name))
        zeros = (*step.inputs[2:], None, None)
        operands = zip(step.inputs, scales, zeros, axes)
        reals = [self._real(x, scale, zero, axis=axis) for x, scale, zero, axis in operands]
        return self.out(operator, *reals, **step.attributes)

    def _scaled_product(self, x: Key, scales: Key) -> Key:
        """Dynamic quantisation multiplies by both operands' scales afterwards."""
        cast, both = self._producers.get(x), self._producers.get(scales)
        product = self._producers.get(cast.inputs[0]) if cast and cast.rule is SAME else None
        if not product or not both or not _is(product, *_PRODUCTS) or not _is(both, "Mul"):
            return None
        for first, second in (both.inputs, both.inputs[::-1]):
            stored = self.out.constants.get(second)
            by_column = _is(product, "MatMulInteger") and stored is not None and stored.ndim == 1
            quantiser = self._producers.get(product.inputs[0])
            is_own = quantiser is not None and first in quantiser.outputs[1:2]
            if is_own and (by_column or self._is_per_tensor(second)):
                return self._product(product, first, second)
        return None


def _layout(axis: int = 1, block_size: int = 0, **_: int) -> tuple[int, int]:
    return axis, block_size


def _packed(x: Value, scale: Value, zero: Value, output_dtype: int = 0, **options: int) -> Value:
    dtype = real_type(scale, output_dtype)
    if x.ndim == 0 or is_float(x.dtype):
        return np.asarray(dequantize(x, scale, zero, *_layout(**options)).astype(dtype))
    return Packed(x, scale, zero, *_layout(**options), np.dtype(dtype))


def _passing_gradients(
    exact: Value,
    x: Value,
    steps: Value,
    *parameters: Value,
    own: Any,
    layout: Any,
    is_dynamic: bool,
) -> Value:
    """`exact` is `x` quantised to `steps`, and then dequantised by a scale that may be another."""
    if KERNELS.get():  # the new runtime measures such ranges by itself
        return x if is_dynamic else exact
    own_scale, own_zero, scale = parameters
    ratio = per_element(scale, x, *layout) / per_element(own_scale, x, *own)
    surrogate = snapped(x, steps, own_scale, own_zero, *own) * ratio
    return straight_through(exact, surrogate.astype(exact.dtype))


def in_real_numbers(graph: Graph) -> Graph:
    rewriter = _Rewriter(graph)
    for step in graph.steps:
        rewriter.add(step)
    return replace(graph, steps=tuple(rewriter.out.done), constants=rewriter.out.constants)
