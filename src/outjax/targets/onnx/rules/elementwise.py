"""Elementwise ops and activations."""

from outjax import ops
from outjax.ir import CONSTANT, Node, Op
from outjax.ir.sizes import estimated_size
from outjax.ir.types import BOOL, F32, F64, I8, I32, I64, SIGNED, U8, U32, U64, UNSIGNED
from outjax.passes.analysis import value_range
from outjax.passes.legalise.bit_arithmetic import fraction_as_float
from outjax.passes.legalise.support import Condition, Support, dtypes, requires
from outjax.passes.matching import splat
from outjax.targets.onnx.rules.table import (
    BITCAST_OPSET,
    FLOATS,
    INTEGERS,
    RULES,
    SINCE_OPSET,
    STORABLE,
    is_float,
    is_number,
    is_single,
    is_storable,
)
from outjax.targets.onnx.writer import Writer, element_type

_is_bool, _is_integer = dtypes(BOOL), dtypes(*INTEGERS)
_is_comparable = dtypes(I8, U8, I32, U32, I64, U64, *FLOATS)
_is_not_negative = requires(
    "no negative operand", lambda node: all(value_range(x)[0] >= 0 for x in node.inputs)
)
_FEWEST_SLOWED = 128


def _operands(out: Writer, node: Node) -> list[Node | str]:
    """Beside a last axis of 1, ONNX Runtime is twenty times as slow with a number of no axes."""
    if node.shape[-1:] != (1,) or estimated_size(node.shape) < _FEWEST_SLOWED:
        return list(node.inputs)
    units = (1,) * node.rank
    return [out.filled(x, units) if x.op is CONSTANT and not x.rank else x for x in node.inputs]


def _direct(
    when: Condition, operators: dict[Op, str], table: Support = RULES, **attrs: object
) -> None:
    @table.emits(*operators, when=when)
    def _emit_operators(out: Writer, node: Node) -> str:
        return out(operators[node.op], *_operands(out, node), **attrs)


@RULES.emits(
    ops.div, when=is_float & requires("a numerator of 1", lambda n: splat(n.inputs[0]) == 1)
)
def _emit_div(out: Writer, node: Node) -> str:
    return out("Reciprocal", node.inputs[1])


_direct(is_number, {ops.add: "Add", ops.sub: "Sub", ops.mul: "Mul", ops.div: "Div"})
_direct(is_number, {ops.lt: "Less", ops.le: "LessOrEqual", ops.absolute: "Abs", ops.sign: "Sign"})
_direct(dtypes(BOOL, *INTEGERS, *FLOATS), {ops.eq: "Equal"})
_direct(dtypes(F32, F64), {ops.rem: "Mod"}, fmod=1)
# On integers the specification allows only the remainder that takes the divisor's sign.
_direct(_is_integer & _is_not_negative, {ops.rem: "Mod"})
_direct(dtypes(*SIGNED, *FLOATS), {ops.neg: "Neg"})
_direct(dtypes(I8, U8, I32, U32, I64, *FLOATS), {ops.select: "Where"})
_direct(_is_bool, {ops.bit_and: "And", ops.bit_or: "Or", ops.bit_xor: "Xor", ops.bit_not: "Not"})
_direct(_is_integer, {ops.bit_and: "BitwiseAnd", ops.bit_or: "BitwiseOr"}, SINCE_OPSET[18])
_direct(_is_integer, {ops.bit_xor: "BitwiseXor", ops.bit_not: "BitwiseNot"}, SINCE_OPSET[18])
_direct(dtypes(*UNSIGNED), {ops.shift_left: "BitShift"}, direction="LEFT")
_direct(dtypes(*UNSIGNED), {ops.shift_right_logical: "BitShift"}, direction="RIGHT")
_direct(is_float, {ops.floor: "Floor", ops.ceil: "Ceil", ops.round_even: "Round", ops.power: "Pow"})
_direct(is_float, {ops.sqrt: "Sqrt", ops.exp: "Exp", ops.log: "Log", ops.tanh: "Tanh"})
_direct(is_float, {ops.sin: "Sin", ops.cos: "Cos", ops.sigmoid: "Sigmoid", ops.relu: "Relu"})
_direct(is_single, {ops.tan: "Tan", ops.asin: "Asin", ops.acos: "Acos", ops.atan: "Atan"})
_direct(is_single, {ops.sinh: "Sinh", ops.cosh: "Cosh", ops.erf: "Erf"})
_direct(is_single, {ops.asinh: "Asinh", ops.acosh: "Acosh", ops.atanh: "Atanh"})
_direct(is_single, {ops.softplus: "Softplus"})
_direct(is_single, {ops.hard_swish: "HardSwish"}, SINCE_OPSET[14])
_direct(is_single, {ops.mish: "Mish"}, SINCE_OPSET[18])


@RULES.emits(ops.hard_sigmoid, when=is_single)
def _emit_hard_sigmoid(out: Writer, node: Node) -> str:
    """OpenCV takes its product with anything for a HardSwish. ONNX Runtime drops the Identity."""
    y = out("HardSigmoid", *node.inputs, alpha=1 / 6, beta=0.5)
    factors = {x for z in out.graph.readers[node] if z.op is ops.mul for x in z.inputs}
    return out("Identity", y) if factors - {node, *node.inputs} else y


@RULES.emits(ops.maximum, ops.minimum, when=_is_comparable)
def _emit_maximum(out: Writer, node: Node) -> str:
    x, bound = node.inputs
    if node.op is ops.maximum:
        return out("Max", *_operands(out, node))
    low = splat(x.inputs[1]) if x.op is ops.maximum else None
    if low is not None and splat(bound) is not None and low <= splat(bound):
        return out("Clip", *x.inputs, bound)
    return out("Min", *_operands(out, node))


@RULES.emits(
    ops.convert,
    when=is_storable & requires("a result of a standard dtype", lambda n: n.dtype in STORABLE),
)
def _emit_convert(out: Writer, node: Node) -> str:
    return out.cast(node.inputs[0], node.dtype)


@SINCE_OPSET[BITCAST_OPSET].emits(ops.bitcast, when=dtypes(I32, U32, F32, I64, U64, F64))
def _emit_bitcast(out: Writer, node: Node) -> str:
    return out("BitCast", *node.inputs, to=element_type(node.dtype))


RULES.rewrites(ops.bitcast, when=dtypes(U32))(fraction_as_float)


@RULES.emits(ops.relu6, when=is_float)
def _emit_relu6(out: Writer, node: Node) -> str:
    return out("Clip", *node.inputs, out.constant(0, node.dtype), out.constant(6, node.dtype))


@RULES.emits(ops.leaky_relu, when=is_single)
def _emit_leaky_relu(out: Writer, node: Node) -> str:
    return out("LeakyRelu", *node.inputs, alpha=node.attrs["slope"])


@RULES.emits(ops.elu, when=is_single)
def _emit_elu(out: Writer, node: Node) -> str:
    return out("Elu", *node.inputs, alpha=node.attrs["alpha"])


@SINCE_OPSET[20].emits(ops.gelu, when=is_single)
def _emit_gelu(out: Writer, node: Node) -> str:
    return out("Gelu", *node.inputs, approximate="tanh" if node.attrs["approximate"] else "none")
