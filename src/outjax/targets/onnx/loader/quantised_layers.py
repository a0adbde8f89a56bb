"""Operators on quantised tensors, each spelled as: dequantise, compute in floats, quantise.

A function here is given the names of its operands, and adds steps that stand for it.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto

from outjax.loading.graphs import Key, Rule, Step
from outjax.loading.quantised import Packed, unpacked
from outjax.loading.values import Value, is_float, namespace
from outjax.targets.onnx.loader.table import RULES

# The numbers that the four bits of bitsandbytes stand for, by `quant_type`.
_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_CODEBOOKS = np.array(
    [
        [*_FP4, *-_FP4],
        [
            *(-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0),
            *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
        ],
    ]
)


@dataclass(frozen=True, eq=False)
class Derived:
    """Names a tensor that the file lacks. A weight keeps the name of the one it comes from."""

    source: Key = None


@dataclass
class Steps:
    """The steps of a graph that is being rewritten."""

    constants: dict[Key, Value]
    done: list[Step] = field(default_factory=list)
    origin: Any = None  # the file's step that new ones stand for

    def __call__(self, rule: str | Rule, *inputs: Key, count: int = 0, **attributes: Any) -> Any:
        """Add a step. It gives a key, or `count` of them."""
        outputs = tuple(Derived() for _ in range(count or 1))
        rule = RULES[rule] if isinstance(rule, str) else rule
        self.done.append(
            replace(self.origin, rule=rule, inputs=inputs, outputs=outputs, attributes=attributes)
        )
        return outputs if count else outputs[0]

    def are_constant(self, *keys: Key) -> bool:
        return all(key is None or key in self.constants for key in keys)

    def folded(self, function: Callable[..., Value], *inputs: Key) -> Key:
        """`function` of some tensors: now if they are stored, and otherwise as a step."""
        if not self.are_constant(*inputs):
            return self(Rule(lambda *operands: unpacked(function(*operands))), *inputs)
        key = Derived(inputs[0] if inputs else None)
        self.constants[key] = function(*map(self.constants.get, inputs))
        return key

    def real(self, *stored: Key, axis: int = 1) -> Key:
        """Of integers, their scale and their zero point."""
        return self("DequantizeLinear", *stored, axis=axis, output_dtype=TensorProto.FLOAT)

    def quantised(self, x: Key, scale: Key, zero: Key) -> Key:
        return self("QuantizeLinear", x, scale, zero, precision=TensorProto.FLOAT)

    def biased(self, y: Key, bias: Key) -> Key:
        return y if bias is None else self("Add", y, bias)


SPELLED_OUT: set[Callable[..., Any]] = set()


def _spells(*names: str) -> Callable[[Callable[..., Any]], Any]:
    def register(function: Callable[..., Any]) -> Any:
        SPELLED_OUT.add(function)
        return RULES.add(*(name.replace("ms.", "com.microsoft.") for name in names))(function)

    return register


def _channels_first(out: Steps, x: Key, channels_last: int) -> Key:
    return out(Rule(lambda x: namespace(x).moveaxis(x, -1, 1)), x) if channels_last else x


def _channels_back(out: Steps, y: Key, channels_last: int) -> Key:
    return out(Rule(lambda y: namespace(y).moveaxis(y, 1, -1)), y) if channels_last else y


def _unary(operator: str, out: Steps, *keys: Key, channels_last: int = 0, **options: Any) -> Key:
    x, x_scale, x_zero, scale, zero = (*keys, None)[:5]
    real = _channels_first(out, out.real(x, x_scale, x_zero), channels_last)
    y = _channels_back(out, out(operator, real, **options), channels_last)
    return _like(out, y, x, scale, zero)


def _like(out: Steps, y: Key, x: Key, scale: Key, zero: Key) -> Key:
    """Without a zero point to say so, the result has the operand's type."""
    if zero is None:
        zero = out(Rule(lambda x: np.zeros((), x.dtype), raw=(0,), measures=True), x)
    return out.quantised(y, scale, zero)


def _binary(operator: str, out: Steps, *keys: Key) -> Key:
    y = out(operator, out.real(*keys[:3]), out.real(*keys[3:6]))
    return _like(out, y, keys[0], *(*keys[6:], None)[:2])


for _name in ("Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool", "ReduceMean"):
    _spells(f"ms.QLinear{_name}")(functools.partial(_unary, _name))
for _name in ("Add", "Mul"):
    _spells(f"ms.QLinear{_name}")(functools.partial(_binary, _name))


@_spells("ms.QLinearSoftmax")
def _softmax(out: Steps, *keys: Key, opset: int, axis: int = -1) -> Key:
    out.origin = replace(out.origin, details=opset)
    return _unary("Softmax", out, *keys, axis=axis)


@_spells("ms.QLinearConcat")
def _concat(out: Steps, scale: Key, zero: Key, *keys: Key, axis: int) -> Key:
    parts = [out.real(*keys[n : n + 3]) for n in range(0, len(keys), 3)]
    return out.quantised(out("Concat", *parts, axis=axis), scale, zero)


@_spells("ms.QLinearWhere")
def _where(out: Steps, condition: Key, *keys: Key) -> Key:
    chosen = out("Where", condition, out.real(*keys[:3]), out.real(*keys[3:6]))
    return out.quantised(chosen, *keys[6:])


@_spells("QLinearMatMul")
def _mat_mul(out: Steps, *keys: Key) -> Key:
    y = out("MatMul", out.real(*keys[:3], axis=-2), out.real(*keys[3:6], axis=-1))
    return out.quantised(y, *keys[6:])


def _real_bias(out: Steps, bias: Key, scale: Key, other: Key, axis: int) -> Key:
    """Its steps are those of the product that it is added to."""
    return bias and out.real(bias, out.folded(lambda a, b: a * b, scale, other), axis=axis)


@_spells("QLinearConv", "ms.QLinearConv")
def _conv(out: Steps, *keys: Key, channels_last: int = 0, **window: Any) -> Key:
    x = _channels_first(out, out.real(*keys[:3]), channels_last)
    bias = _real_bias(out, (*keys, None)[8], keys[1], keys[4], 0)
    y = out("Conv", x, out.real(*keys[3:6], axis=0), bias, **window)
    return out.quantised(_channels_back(out, y, channels_last), *keys[6:8])


@_spells("ms.QGemm")
def _gemm(out: Steps, *keys: Key, alpha: float = 1.0, transA: int = 0, transB: int = 0) -> Key:
    bias, scale, zero = (*keys, None, None, None)[6:9]
    a, b = out.real(*keys[:3]), out.real(*keys[3:6], axis=0 if transB else 1)
    c = _real_bias(out, bias, keys[1], keys[4], -1)
    y = out("Gemm", a, b, c, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return y if scale is None else out.quantised(y, scale, zero)


@_spells("ms.MatMulIntegerToFloat")
def _mat_mul_to_float(out: Steps, a: Key, b: Key, a_scale: Key, b_scale: Key, *rest: Key) -> Key:
    a_zero, b_zero, bias = (*rest, None, None, None)[:3]
    y = out("MatMul", out.real(a, a_scale, a_zero, axis=-1), out.real(b, b_scale, b_zero, axis=-1))
    return out.biased(out("CastLike", y, b_scale), bias)


@_spells("ms.DynamicQuantizeMatMul")
def _dynamic_mat_mul(out: Steps, x: Key, b: Key, b_scale: Key, *rest: Key) -> Key:
    a, a_scale, a_zero = out("DynamicQuantizeLinear", x, count=3)
    return _mat_mul_to_float(out, a, b, a_scale, b_scale, a_zero, *rest)


@_spells("ms.QAttention")
def _attention(out: Steps, *keys: Key, **options: Any) -> Key:
    x, w, bias, x_scale, w_scale, mask, x_zero, w_zero, past = (*keys, *[None] * 4)[:9]
    operands = out.real(x, x_scale, x_zero), out.real(w, w_scale, w_zero), bias, mask, past
    return out("com.microsoft.Attention", *operands, count=len(out.origin.outputs), **options)


@_spells("ms.QEmbedLayerNormalization")
def _embedding(out: Steps, ids: Key, segments: Key, *keys: Key, **options: Any) -> Key:
    tables = [stored[0] and out.real(*stored) for stored in zip(keys[:5], keys[6:11], keys[11:])]
    operator = "com.microsoft.EmbedLayerNormalization"
    return out(operator, ids, segments, *tables, keys[5], count=2, **options)


@_spells("ms.DynamicQuantizeLSTM")
def _lstm(out: Steps, x: Key, w: Key, r: Key, *keys: Key, **options: Any) -> Key:
    """Its activations stay float. The kernel quantises them afresh at each step."""

    def matrices(values: Value, scale: Value, zero: Value) -> Packed:
        by_gate = (part.reshape(len(values), -1, 1) for part in (scale, zero))
        return Packed(values.swapaxes(1, 2), *by_gate)

    w, r = out.folded(matrices, w, *keys[5:7]), out.folded(matrices, r, *keys[7:9])
    return out("LSTM", x, w, r, *keys[:5], count=3, **options)


def _fields(data: Value, bits: int) -> Value:
    """The numbers in each byte, low bits first, along the last axis."""
    if bits not in (2, 4, 8):
        raise ValueError(f"its numbers have {bits} bits")
    fields = (data[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & np.uint8(2**bits - 1)
    return fields.reshape(*data.shape[:-1], -1).astype(np.uint8 if bits == 8 else ml_dtypes.uint4)


def _blocks(values: Value, scale: Value, zero: Value, bits: int, axis: int, block: int) -> Packed:
    """Unsigned bytes are centred unless they have zero points, which are packed as they are."""
    if zero is None:
        zero = np.array(2 ** (bits - 1), values.dtype)
    elif not is_float(zero.dtype):
        zero = _fields(zero.reshape(*scale.shape[:-1], -1), bits)[..., : scale.shape[-1]]
    zero = zero.reshape(scale.shape) if zero.size > 1 else zero
    return Packed(values, scale, zero, axis, block, np.dtype(scale.dtype))


@_spells("ms.MatMulNBits")
def _mat_mul_n_bits(
    out: Steps,
    a: Key,
    *keys: Key,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Key:
    def matrix(data: Value, scale: Value, zero: Value, groups: Value) -> Packed:
        values = _fields(data.reshape(N, -1), bits)[:, :K]
        packed = _blocks(values, scale.reshape(N, -1), zero, bits, 1, block_size)
        if groups is None:
            return packed
        zero = packed.zero[:, groups[:K]] if packed.zero.size > 1 else packed.zero
        return replace(packed, scale=packed.scale[:, groups[:K]], zero=zero, block=0)

    *stored, bias = (*keys, None, None, None)[:5]
    return out.biased(out("MatMul", a, out("Transpose", out.folded(matrix, *stored))), bias)


@_spells("ms.MatMulBnb4")
def _mat_mul_bnb4(
    out: Steps,
    a: Key,
    *keys: Key,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Key:
    def matrix(data: Value, scale: Value) -> Value:
        xp = namespace(data, scale)
        codes = xp.stack([data >> 4, data & 15], -1).reshape(-1)[: N * K]
        real = (
            xp.asarray(_CODEBOOKS[quant_type], np.float32)[codes]
            * scale[xp.arange(len(codes)) // block_size]
        )
        return real.reshape(N, K).astype(scale.dtype)

    b = out.folded(matrix, *keys)
    return out("MatMul", a, out("Transpose", b) if transB else b)


@_spells("ms.GatherBlockQuantized")
def _gather_blocks(
    out: Steps,
    data: Key,
    indices: Key,
    scale: Key,
    zero: Key = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Key:
    def table(data: Value, scale: Value, zero: Value) -> Packed:
        if data.dtype == np.uint8:
            return _blocks(_fields(data, bits), scale, zero, bits, quantize_axis, block_size)
        return Packed(data, scale, zero, quantize_axis, block_size, np.dtype(scale.dtype))

    return out("Gather", out.folded(table, data, scale, zero), indices, axis=gather_axis)
