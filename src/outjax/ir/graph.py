"""Ops, nodes and graphs.

A node is its own value. An op with several results yields a node whose results are read with
`part`. A region is a graph held in an attribute; it captures nothing but size variables.
"""

import enum
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from outjax.errors import Source
from outjax.ir import staging
from outjax.ir.sizes import Dim, Shape, variables_in
from outjax.ir.types import Type


class Trait(enum.Flag):
    """What passes may assume of an op without knowing it."""

    NONE = 0
    ELEMENTWISE = enum.auto()  # operands are scalars or broadcast along axes of length 1
    COMMUTATIVE = enum.auto()
    MOVES_DATA = enum.auto()  # only copies elements, whatever their type
    REDUCTION = enum.auto()  # reduces `axes` to length 1
    ALONG_AXES = enum.auto()  # keeps the shape, and mixes elements only along `axis` or `axes`
    SIGN_AGNOSTIC = enum.auto()  # the same bits for signed and unsigned integers
    BIT_LEVEL = enum.auto()  # depends on the dtype's width, so it cannot be widened
    BROADCASTS = enum.auto()  # elementwise, but with several results, and operands of any rank
    HIGH_LEVEL = enum.auto()  # recognised in the user's program, and reported


@dataclass(eq=False, repr=False)
class Op:
    """An operation: its meaning in JAX, its type rule and, if it has one, its definition.

    `compute` and `definition` take arrays and keyword attributes; `infer` takes types instead.
    Calling an op on arrays inside a definition yields that very op in the IR.
    """

    name: str
    compute: Callable[..., Any]
    infer: Callable[..., Any] | None = None
    traits: Trait = Trait.NONE
    definition: Callable[..., Any] | None = None
    fold: Callable[..., Any] | None = None  # `compute` in NumPy, for constants
    controls: Sequence[int] = ()  # operands that are indices or conditions, not data

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *arrays: Any, **attrs: Any) -> Any:
        return staging.stage(self, arrays, attrs)

    def has(self, traits: Trait) -> bool:
        """Whether the op has any of these traits."""
        return self.traits._value_ & traits._value_ != 0

    @property
    def survives_vmap(self) -> bool:
        return self.has(Trait.BROADCASTS)

    def define(self, definition: Callable[..., Any]) -> Callable[..., Any]:
        """Decorator: how to compute this op from others, for targets that lack it."""
        self.definition = definition
        return definition

    def result_type(self, types: Sequence[Type], attrs: Mapping[str, Any]) -> Any:
        """A `Type`, or a list of them for an op with several results."""
        if self.infer:
            return self.infer(*types, **attrs)
        return staging.traced_type(self.compute, types, attrs)


class Data:
    """A constant's array, compared by its bits. Often a view of the user's weights."""

    __slots__ = ("_hash", "array")

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        sample = array.flat[:: max(1, array.size // 61)]
        self._hash = hash((array.shape, array.dtype, sample.tobytes()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Data) or self._hash != other._hash:
            return False
        mine, theirs = self.array, other.array
        if (mine.shape, mine.dtype) != (theirs.shape, theirs.dtype):
            return False
        same_memory = mine.ctypes.data == theirs.ctypes.data and mine.strides == theirs.strides
        return same_memory or mine.tobytes() == theirs.tobytes()


class Node:
    """One application of an op. Immutable; within a region, equal nodes are one object."""

    __slots__ = ("attrs", "depth", "facts", "inputs", "op", "source", "type", "types")

    def __init__(
        self,
        op: Op,
        inputs: tuple["Node", ...],
        attrs: Mapping[str, Any],
        result: Type | list[Type],
        source: Source | None = None,
    ) -> None:
        self.op, self.inputs, self.attrs, self.source = op, inputs, attrs, source
        self.types = (result,) if isinstance(result, Type) else tuple(result)
        # None when the op has several results.
        self.type: Type = result if isinstance(result, Type) else None  # type: ignore[assignment]
        self.depth: int = max([x.depth for x in inputs], default=-1) + 1
        # Analyses cache what they prove of the node's value here.
        self.facts: dict[str, Any] = {}

    @property
    def result(self) -> Type | list[Type]:
        return list(self.types) if self.type is None else self.type

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> np.dtype:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def size(self) -> Dim:
        return self.type.size

    @property
    def array(self) -> np.ndarray:
        """The value of a `constant` node."""
        return self.attrs["value"].array

    @property
    def data_inputs(self) -> list["Node"]:
        return [x for i, x in enumerate(self.inputs) if i not in self.op.controls]

    @property
    def data_dtype(self) -> np.dtype:
        """The dtype that the op computes on: its first data operand's, else its result's."""
        data = self.data_inputs
        return data[0].dtype if data else self.types[0].dtype

    @property
    def regions(self) -> dict[str, "Graph"]:
        return {name: value for name, value in self.attrs.items() if isinstance(value, Graph)}

    def __repr__(self) -> str:
        return f"<{self.op.name} {', '.join(map(str, self.types))}>"


class Graph:
    """The nodes that `outputs` depend on; any other is dead and simply absent."""

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """Live nodes other than inputs, each after its operands."""
        order: list[Node] = []
        seen = set(self.inputs)
        stack = [(node, False) for node in reversed(self.outputs)]
        while stack:
            node, operands_done = stack.pop()
            if operands_done:
                order.append(node)
            elif node not in seen:
                seen.add(node)
                stack.append((node, True))
                stack.extend([(x, False) for x in reversed(node.inputs) if x not in seen])
        return order

    @functools.cached_property
    def uses(self) -> Counter[Node]:
        """How many nodes and outputs read each node."""
        return Counter([*(x for node in self.nodes for x in set(node.inputs)), *self.outputs])

    @functools.cached_property
    def readers(self) -> dict[Node, list[Node]]:
        readers = defaultdict(list)
        for node in self.nodes:
            for x in dict.fromkeys(node.inputs):
                readers[x].append(node)
        return readers

    def walk(self) -> Iterator[Node]:
        """Every node, those of nested regions included."""
        for node in self.nodes:
            if node.attrs:
                for region in node.regions.values():
                    yield from region.walk()
            yield node

    @functools.cached_property
    def size_variables(self) -> list[str]:
        """The free sizes that anything in the graph mentions, sorted."""
        mentions = {
            value
            for node in (*self.inputs, *self.walk())
            for value in (*(result.shape for result in node.types), *node.attrs.values())
        }
        bound = {node.attrs.get("binds") for node in self.walk()}  # by a region, as it runs
        return sorted(variables_in(tuple(mentions)) - bound)


def _has_no_value(*_: Any, **__: Any) -> Any:
    raise TypeError("an input has no value of its own")


INPUT = Op("input", _has_no_value)
CONSTANT = Op("constant", lambda *, value: value.array, lambda *, value: Type.of(value.array))
PART = Op("part", lambda results, *, index: results[index])
# Stands for a rewritten node with several results, until `part` takes it apart.
PACK = Op("pack", lambda *results: results, lambda *types: list(types))
