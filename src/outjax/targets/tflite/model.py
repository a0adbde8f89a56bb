"""A TFLite model in memory. Tensors and operators refer to each other; the file numbers them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from outjax.errors import Source
from outjax.ir import Data, Shape, Type
from outjax.ir.types import F32


class Scaling(NamedTuple):
    """What a quantised tensor's integers stand for: `scale * (code - zero_point)`."""

    scales: Data  # one, one for each index of `axis`, or in float16 one for each block
    zero_point: int
    axis: int = 0
    block: int = 0  # elements of the last axis that share a scale

    @classmethod
    def of(cls, scales: Any, zero_point: Any, axis: int = 0) -> "Scaling":
        scales = np.asarray(scales, F32)
        return cls(Data(scales.reshape(-1 if scales.size > 1 else ())), int(zero_point), axis)


RESOURCE = np.dtype(object)  # the dtype of a variable's handle


@dataclass(eq=False, slots=True)
class Tensor:
    type: Type
    data: Data | None = None  # converted to the tensor's dtype as it is written
    producer: "Operator | None" = None
    name: str = ""
    scaling: Scaling | None = None

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> np.dtype:
        return self.type.dtype

    @property
    def is_constant(self) -> bool:
        """Also true of a constant that is unpacked when the file is loaded."""
        is_unpacked = self.producer and self.producer.name == "DEQUANTIZE"
        return bool(self.producer.operands[0].data if self.producer and is_unpacked else self.data)


@dataclass(eq=False, slots=True)
class Operator:
    """A builtin. `options` has the schema's fields in snake case.

    Where the file holds a number, an option is a subgraph, a dtype or the name of an enum's member.
    """

    name: str
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor]
    options: dict[str, Any]
    source: Source | None

    @property
    def operands(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor]

    @property
    def callees(self) -> list["Subgraph"]:
        return [value for value in self.options.values() if isinstance(value, Subgraph)]


@dataclass(eq=False)
class Subgraph:
    name: str
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    operators: Sequence[Operator]
    # The free sizes that the file has before any input is resized.
    default_sizes: dict[str, int] = field(default_factory=dict)

    def nested(self) -> Iterator["Subgraph"]:
        """The subgraphs that this one calls, directly or not."""
        for operator in self.operators:
            for callee in operator.callees:
                yield callee
                yield from callee.nested()


def all_subgraphs(entries: Sequence[Subgraph]) -> list[Subgraph]:
    """Entry points first, as LiteRT's plain API runs subgraph 0."""
    return list(
        dict.fromkeys([*entries, *(inner for entry in entries for inner in entry.nested())])
    )
