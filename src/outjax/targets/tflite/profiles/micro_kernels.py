"""The kernels that an application registers with TFLite Micro."""

from collections.abc import Sequence

from outjax.errors import Problem, UnsupportedOpError
from outjax.ir.types import I4, U8, is_float
from outjax.targets.tflite.model import RESOURCE, Operator

# Most methods of MicroMutableOpResolver are named after their builtin, in other letter case.
_METHODS = {"BATCH_MATMUL": "BatchMatMul", "CUMSUM": "CumSum", "PADV2": "PadV2"}


def resolver_note(operators: Sequence[Operator]) -> str:
    names = sorted({operator.name for operator in operators})
    methods = (_METHODS.get(name, name.title().replace("_", "")) for name in names)
    calls = ", ".join(f"Add{method}()" for method in methods)
    return f"Register with a MicroMutableOpResolver<{len(names)}>: {calls}."


def refuse_floats(operators: Sequence[Operator]) -> None:
    """For a file with integer inputs and outputs, whose target may have no unit for floats."""
    in_float = [
        operator
        for operator in operators
        if any(
            x.dtype != RESOURCE and is_float(x.dtype)
            for x in (*operator.operands, *operator.outputs)
        )
    ]
    causes = [x for x in in_float if x.name not in ("QUANTIZE", "DEQUANTIZE")] or in_float
    remedy = "Leave it out of the function, or leave out io_dtype= to allow floats."
    if causes:
        raise UnsupportedOpError.listing(
            Problem(f"{x.name} would stay in float32, in a file of integers.", x.source, remedy)
            for x in causes
        )


def _lack(operator: Operator) -> str | None:
    dtypes = {x.dtype for x in (*operator.operands, *operator.outputs)}
    if I4 in dtypes:
        return f"no {operator.name} of 4-bit weights"
    if operator.name == "CAST" and U8 in dtypes:
        return "no CAST to uint8"
    scaling = operator.operands[0].scaling if operator.name == "DEQUANTIZE" else None
    return "no DEQUANTIZE by channel" if scaling and scaling.scales.array.size > 1 else None


def refuse_missing(operators: Sequence[Operator]) -> None:
    """What the rules cannot tell before the operators are written."""
    lacks = ((lack, operator.source) for operator in operators if (lack := _lack(operator)))
    if problems := [
        Problem(f"TFLite Micro has {lack}.", source, "Use int8.") for lack, source in lacks
    ]:
        raise UnsupportedOpError.listing(problems)
