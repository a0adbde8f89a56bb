"""What a target supports: a table of rules, each guarded by conditions that give their reason."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from outjax.frontend import expand
from outjax.ir import CONSTANT, Builder, Node, Op, Rule, Type
from outjax.ir.sizes import is_static
from outjax.passes.analysis import Edge
from outjax.passes.legalise.empty import lacks_elements

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Condition:
    """A predicate on a node. `objection` gives the reason it fails, or None. Join with `&`."""

    objection: Callable[[Node], str | None]

    def __and__(self, other: "Condition") -> "Condition":
        return Condition(lambda node: self.objection(node) or other.objection(node))


def requires(what: str, holds: Callable[[Node], Any]) -> Condition:
    return Condition(lambda node: None if holds(node) else f"it needs {what}")


def dtypes(*allowed: np.dtype) -> Condition:
    """The dtype that the op computes on is one of these."""
    return Condition(
        lambda node: None if node.data_dtype in allowed else f"it has no {node.data_dtype} kernel"
    )


def _types_round(node: Node) -> list[Type]:
    return [*(x.type for x in node.inputs), *node.types]


def max_rank(limit: int) -> Condition:
    return requires(
        f"at most {limit} axes",
        lambda node: all(x.rank <= limit for x in _types_round(node)),
    )


def constant_operand(index: int) -> Condition:
    return requires(f"operand {index} constant", lambda node: node.inputs[index].op is CONSTANT)


def combines(*kinds: str) -> Condition:
    """Of a scatter."""
    return requires(" or ".join(kinds), lambda node: node.attrs["combine"] in kinds)


always = Condition(lambda node: None)
static_shapes = requires(
    "fixed sizes", lambda node: all(is_static(x.shape) for x in _types_round(node))
)


class Guard(NamedTuple):
    """A safer form of some nodes, for use where the edge cases that are read call for it."""

    concerns: Callable[[Node], bool]
    is_needed: Callable[[Node, Mapping[Node, Edge]], bool]
    rule: Rule


class Support:
    """One target's rules. Inputs, constants and parts are the writer's own business.

    A node that no `emits` rule accepts is legalised by the first of these that applies: the
    target's `lowers` and `rewrites` rules, a wider dtype, fewer axes, the op's definition.
    """

    def __init__(self, name: str, base: "Support | None" = None) -> None:
        self.name = name  # as in "ONNX cannot compute ..."
        self.emitters: dict[Op, list[tuple[Condition, Callable[..., Any]]]] = defaultdict(list)
        self.lowerings: dict[Op, list[tuple[Condition, Rule]]] = defaultdict(list)
        # Must hold for every emitted node. A variant of a target narrows it.
        self.limit: Condition = base.limit if base else always
        self.guards: list[Guard] = [*base.guards] if base else []
        if base:
            self.emitters.update({op: list(rules) for op, rules in base.emitters.items()})
            self.lowerings.update({op: list(rules) for op, rules in base.lowerings.items()})

    def emits(self, *ops: Op, when: Condition = always) -> Callable[[F], F]:
        """Decorator: the function that writes these ops. Its signature is the writer's choice."""

        def add(emit: F) -> F:
            for op in ops:
                self.emitters[op].append((when, emit))
            return emit

        return add

    def rewrites(self, *ops: Op, when: Condition = always) -> Callable[[Rule], Rule]:
        """Decorator: a builder rule for nodes that no `emits` rule accepts. It may return None."""

        def add(rule: Rule) -> Rule:
            for op in ops:
                self.lowerings[op].append((when, rule))
            return rule

        return add

    def lowers(self, *ops: Op, when: Condition = always) -> Callable[[F], F]:
        """Decorator: like `rewrites`, but written in JAX as a definition is."""

        def add(function: F) -> F:
            def rule(builder: Builder, node: Node) -> list[Node]:
                return expand(builder, function, *node.inputs, **node.attrs)

            self.rewrites(*ops, when=when)(rule)
            return function

        return add

    def withholds(self, *ops: Op, when: Condition = always, reason: str = "") -> None:
        """The `emits` rules so far no longer serve these nodes, which are legalised instead."""
        objection = reason or "it has no kernel that gets this right"
        elsewhere = Condition(lambda node: None if when.objection(node) else objection)
        for op in filter(self.emitters.__contains__, ops):
            self.emitters[op] = [(elsewhere & old, emit) for old, emit in self.emitters[op]]

    def replaces(self, *ops: Op, when: Condition = always) -> Callable[[Rule], Rule]:
        """Decorator: like `rewrites`, but it comes before all the rules so far, `emits` too."""

        def add(rule: Rule) -> Rule:
            self.withholds(*ops, when=when)
            for op in ops:
                self.lowerings[op].insert(0, (when, rule))
            return rule

        return add

    def substitutes(self, function: Any, *ops: Op, when: Condition = always) -> None:
        """Like `replaces`, but written as a definition is. It may have a parameter for the `op`."""
        takes_op = "op" in inspect.signature(function).parameters

        @self.replaces(*ops, when=when)
        def _substitute(builder: Builder, node: Node) -> list[Node]:
            attrs = {**node.attrs, "op": node.op} if takes_op else node.attrs
            return expand(builder, function, *node.inputs, **attrs)

    def emitter(self, node: Node) -> Callable[..., Any] | None:
        if self.limit.objection(node) is None and not lacks_elements(node):
            for condition, emit in self.emitters.get(node.op, ()):
                if condition.objection(node) is None:
                    return emit
        return None

    def objection(self, node: Node) -> str:
        """Why no `emits` rule accepts the node. The last of them is the most general."""
        rules = reversed(self.emitters.get(node.op, ()))
        reasons = (condition.objection(node) for condition, _ in rules)
        return self.limit.objection(node) or next(reasons, None) or "it has no such operator"
