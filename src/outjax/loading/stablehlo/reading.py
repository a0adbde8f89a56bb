"""From MLIR's bytecode to plain data. A damaged module may end the process that parses it."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from jax.extend.mlir import deserialize_portable_artifact
from jax.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from outjax.errors import RunError, UnsupportedOpError
from outjax.files.description import LoadError, check_nesting
from outjax.system.isolation import isolated

_DIMENSION_NUMBERS = (
    *(stablehlo.ConvDimensionNumbers, stablehlo.DotDimensionNumbers),
    *(stablehlo.GatherDimensionNumbers, stablehlo.ScatterDimensionNumbers),
)
_NAMES = {
    "i1": "bool",
    "bf16": "bfloat16",
    "complex<f32>": "complex64",
    "complex<f64>": "complex128",
}
_KINDS = {"f": "float", "i": "int", "ui": "uint"}


class Tensor(NamedTuple):
    shape: tuple[int | None, ...]
    dtype: np.dtype


class Operation(NamedTuple):
    name: str  # without `stablehlo.`; a custom call has its target's
    operands: tuple[int, ...]
    results: tuple[int, ...]
    types: tuple[Tensor | None, ...]
    attributes: dict[str, Any]
    regions: tuple["Block", ...]


class Block(NamedTuple):
    arguments: tuple[int, ...]
    operations: tuple[Operation, ...]
    results: tuple[int, ...]

    def walk(self) -> Iterator[Operation]:
        for operation in self.operations:
            yield operation
            for region in operation.regions:
                yield from region.walk()


class Module(NamedTuple):
    functions: dict[str, Block]
    names: dict[str, list[str]]  # what each function's author called its arguments, or ""
    is_wide: bool  # it has 64-bit types

    def walk(self) -> Iterator[Operation]:
        for function in self.functions.values():
            yield from function.walk()


def read_module_apart(bytecode: bytes) -> Module:
    try:
        return isolated(read_module, bytecode)
    except RunError:
        raise LoadError("its StableHLO module is damaged") from None


def read_module(bytecode: bytes) -> Module:
    with make_ir_context():
        try:
            module = deserialize_portable_artifact(bytecode)
        except Exception:
            raise LoadError(
                "its StableHLO module is damaged, or newer than this jaxlib reads"
            ) from None
        reader, functions, names = _Reader(), {}, {}
        for function in module.body.operations:
            if function.operation.name == "func.func" and len(function.regions[0].blocks):
                name, block = function.attributes["sym_name"].value, function.regions[0].blocks[0]
                functions[name] = reader.block(block, 0)
                found = (re.match(r'loc\("([^"]*)"', str(x.location)) for x in block.arguments)
                names[name] = [match[1] if match else "" for match in found]
    if "main" not in functions:
        raise LoadError("its StableHLO module has no main function")
    return Module(functions, names, reader.is_wide)


class _Reader:
    def __init__(self) -> None:
        self._numbers: dict[Any, int] = {}
        self.is_wide = False

    def _values(self, values: Any) -> tuple[int, ...]:
        return tuple(self._numbers.setdefault(value, len(self._numbers)) for value in values)

    def block(self, block: Any, depth: int) -> Block:
        check_nesting(depth)
        *operations, last = (view.operation for view in block.operations)
        arguments = self._values(block.arguments)
        body = tuple(self._operation(operation, depth) for operation in operations)
        return Block(arguments, body, self._values(last.operands))

    def _operation(self, operation: Any, depth: int) -> Operation:
        types = tuple(_type(result.type) for result in operation.results)
        if operation.name == "stablehlo.constant" and types[0] and not _is_plain(types[0].dtype):
            text = operation.get_asm(use_local_scope=True, assume_verified=True)
            attributes = {"value": _printed(text, types[0])}
        else:
            named = (operation.attributes[n] for n in range(len(operation.attributes)))
            attributes = {x.name: _attribute(x.attr) for x in named if "layouts" not in x.name}
        name = str(attributes.get("call_target_name", operation.name)).removeprefix("stablehlo.")
        self.is_wide |= any(x and x.dtype.name.endswith(("t64", "128")) for x in types)
        regions = tuple(self.block(region.blocks[0], depth + 1) for region in operation.regions)
        operands, results = self._values(operation.operands), self._values(operation.results)
        return Operation(name, operands, results, types, attributes, regions)


def _type(type: Any) -> Tensor | None:
    if not isinstance(type, ir.RankedTensorType):
        return None
    name = str(type.element_type)
    if plain := re.fullmatch(r"(f|i|ui)(\d+)(E\w+)?", name):
        spelled = _KINDS[plain[1]] + plain[2] + (f"_{plain[3].lower()}" if plain[3] else "")
        name = _NAMES.get(name, spelled)
    name = _NAMES.get(name, name)
    if not hasattr(ml_dtypes, name) and not hasattr(np, name):
        raise UnsupportedOpError(f"it holds a tensor of {name[:60]}, which JAX lacks")
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    return Tensor(tuple(size if size >= 0 else None for size in type.shape), dtype)


def _attribute(attribute: Any) -> Any:
    if isinstance(attribute, ir.DenseElementsAttr):
        return _elements(attribute)
    if isinstance(attribute, ir.ArrayAttr):
        return [_attribute(item) for item in attribute]
    if isinstance(attribute, ir.DictAttr):
        return {attribute[n].name: _attribute(attribute[n].attr) for n in range(len(attribute))}
    if isinstance(attribute, ir.DenseI64ArrayAttr | ir.DenseBoolArrayAttr):
        return tuple(attribute)
    if isinstance(attribute, ir.StringAttr):
        return attribute.value_bytes.decode(errors="replace")
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.FlatSymbolRefAttr):
        return attribute.value
    for kind in _DIMENSION_NUMBERS:
        if kind.isinstance(attribute):
            fields = [name for name, item in vars(kind).items() if isinstance(item, property)]
            return {name: getattr(kind(attribute), name) for name in fields}
    enumerated = re.fullmatch(r"#stablehlo<\w+ (\w+)>", str(attribute))
    return enumerated and enumerated[1]


def _is_plain(dtype: np.dtype) -> bool:
    """Whether the bindings give its elements as an array."""
    return dtype.kind in "fiu" and dtype.isbuiltin == 1


def _elements(attribute: Any) -> np.ndarray:
    type: Any = _type(attribute.type)
    if attribute.is_splat or not _is_plain(type.dtype) or 0 in type.shape:
        return _printed(str(attribute), type)
    return np.array(attribute).view(type.dtype).reshape(type.shape)


def _printed(text: str, type: Tensor) -> np.ndarray:
    """One element stands for all if they are equal, so that a small file takes little memory."""
    text = text.partition("dense")[2].partition("> : ")[0]
    shape: Any = type.shape if text.startswith(('<"', "<[")) or 0 in type.shape else ()
    if text.startswith('<"0x'):
        data = np.frombuffer(bytes.fromhex(text[4:-1]), np.uint8)
        if type.dtype == bool and data.size < (count := int(np.prod(shape))):
            data = np.unpackbits(data, count=count, bitorder="little")
        return (data != 0 if type.dtype == bool else data.view(type.dtype)).reshape(shape)
    part = np.finfo(type.dtype).dtype if type.dtype.kind == "c" else type.dtype
    numbers = [_number(word, part) for word in re.findall(r"[-+\w.]+", text)]
    return np.array(numbers, part).view(type.dtype).reshape(shape)


def _number(word: str, dtype: np.dtype) -> Any:
    if word.startswith("0x"):
        return np.array(int(word, 16), f"u{dtype.itemsize}").view(dtype)
    return word == "true" if dtype.kind == "b" else float(word) if "." in word else int(word)
