"""The legaliser: ops, dtypes and ranks in one fixpoint."""

import enum
import itertools
from collections.abc import Callable, Iterator, Sequence

from jax.errors import InconclusiveDimensionOperation

from outjax import ops
from outjax.errors import Problem, Refusal, UnsupportedOpError
from outjax.frontend import expand
from outjax.frontend.mistakes import undecided_size
from outjax.ir import CONSTANT, INPUT, PART, Builder, Graph, Node, Rewrites, Trait, rewrite
from outjax.ir.dump import dumped
from outjax.ir.graph import PACK
from outjax.ir.sizes import is_static
from outjax.ir.types import is_complex
from outjax.passes.contractions import lower_einsum
from outjax.passes.legalise import widen
from outjax.passes.legalise.complex import split_complex
from outjax.passes.legalise.empty import lacks_elements, with_elements
from outjax.passes.legalise.ranks import rank_strategies
from outjax.passes.legalise.support import Support
from outjax.passes.simplify import CANONICAL, LOCAL, constants
from outjax.passes.simplify.control import drop_unread_results

_MOST_ROUNDS = 60  # far more than any chain of definitions needs, so only a cycle reaches it
Replacement = Node | Sequence[Node] | None


class Phase(enum.Enum):
    """A round runs the first of these that has work left."""

    EXPAND = "expand"  # definitions, whose results the canonical rules may still reorder
    COMPUTE = "compute"  # other ops that compute, which may absorb the movement before them
    MOVE = "move"  # ops that move data

    @classmethod
    def of(cls, node: Node, support: Support) -> "Phase":
        if _is_plain_expansion(node, support):
            return cls.EXPAND
        return cls.MOVE if node.op.has(Trait.MOVES_DATA) else cls.COMPUTE


def legalise(graph: Graph, support: Support, tuning: Rewrites | None = None) -> Graph:
    """`tuning` adds rules for the first rounds, which expand definitions."""
    legaliser = _Legaliser(support)
    rules = CANONICAL + tuning if tuning else CANONICAL
    graph = dumped("legalise-layout", drop_unread_results(rewrite(graph, rules), LOCAL))
    for _ in range(_MOST_ROUNDS):
        if any(is_complex(type.dtype) for x in (*graph.inputs, *graph.walk()) for type in x.types):
            graph = dumped("legalise-split-complex", rewrite(split_complex(graph), rules))
        pending = {Phase.of(node, support) for node in graph.walk() if legaliser.is_pending(node)}
        if (phase := next((phase for phase in Phase if phase in pending), None)) is None:
            break
        if phase is not Phase.EXPAND or legaliser.has_reranked:
            rules = LOCAL  # the others would undo a change of dtype or rank
        graph = rewrite(graph, rules, legaliser.visitor(phase), settled=True)
        graph = dumped(f"legalise-{phase.value}", drop_unread_results(graph, LOCAL))
    refused = [node for node in graph.walk() if not legaliser.accepts(node)]
    if refused:
        raise UnsupportedOpError.listing(map(legaliser.problem, refused))
    return graph


def _is_plain_expansion(node: Node, support: Support) -> bool:
    """Whether lowering the node leaves nothing that the reordering rules could undo."""
    whole = node.op.has(Trait.HIGH_LEVEL) or node.op not in support.emitters
    return node.op is ops.einsum or (whole and node.op.definition is not None)


class _Legaliser:
    def __init__(self, support: Support) -> None:
        self.support = support
        self.has_reranked = False
        self.accepted: set[Node] = set()
        self.refusals: dict[tuple, Refusal] = {}

    def accepts(self, node: Node) -> bool:
        if node not in self.accepted:
            if node.op not in (INPUT, CONSTANT, PART, PACK) and not self.support.emitter(node):
                return False
            self.accepted.add(node)
        return True

    def is_pending(self, node: Node) -> bool:
        return not self.accepts(node) and _kind(node) not in self.refusals

    def problem(self, node: Node) -> Problem:
        endless = Refusal(f"{self.support.name} cannot compute {node.op.name}: its lowering loops.")
        return self.refusals.get(_kind(node), endless).at(node.source)

    def visitor(self, phase: Phase) -> Callable[[Builder, Node], Replacement]:
        def chosen(node: Node) -> bool:
            if phase is Phase.EXPAND:
                return _is_plain_expansion(node, self.support)
            return phase is Phase.MOVE or not node.op.has(Trait.MOVES_DATA)

        def visit(b: Builder, node: Node) -> Replacement:
            if not self.is_pending(node) or not chosen(node):
                return None
            try:
                return self._lower(b, node)
            except Refusal as refusal:
                self.refusals[_kind(node)] = refusal
            except InconclusiveDimensionOperation as error:
                self.refusals[_kind(node)] = undecided_size(node.op.name, error)
            except TypeError as error:  # a definition counted to a free size
                if all(is_static(x.shape) for x in node.inputs):
                    raise
                self.refusals[_kind(node)] = undecided_size(node.op.name, error)
            return None

        return visit

    def _lower(self, b: Builder, node: Node) -> Replacement:
        if lacks_elements(node):
            return with_elements(b, node)
        for condition, rule in self.support.lowerings.get(node.op, ()):
            if condition.objection(node) is None and (lowered := rule(b, node)) is not None:
                return lowered
        if node.op is ops.einsum:
            return lower_einsum(b, node)
        if widen.is_low_precision(node):
            return widen.in_float32(b, node)
        if strategy := next(self._workable(node, depth=1), None):
            self.has_reranked |= strategy in rank_strategies(node)
            return strategy(b, node)
        if node.op.definition:
            return expand(b, node.op.definition, *node.inputs, **node.attrs)
        # Weights of a type that the target lacks, which were too large to fold earlier.
        if node.op.fold and all(x.op is CONSTANT for x in node.inputs) and is_static(node.shape):
            return b.constant(
                node.op.fold(*(x.array for x in node.inputs), **node.attrs), node.dtype
            )
        types = ", ".join(str(x.type) for x in node.inputs[:3])
        raise Refusal(
            f"{self.support.name} cannot compute {node.op.name}({types}):"
            f" {self.support.objection(node)}.",
            "Use 32-bit types here."
            if node.data_dtype.itemsize == 8
            else "Compute it with other ops or types; docs/support.md lists what works.",
        )

    def _workable(self, node: Node, depth: int) -> Iterator[widen.Strategy]:
        """Changes of dtype or rank after which the target takes the op, or soon will."""
        if node.op not in self.support.emitters and node.op not in self.support.lowerings:
            return
        retypings = widen.integer_strategies(node) if depth else ()
        # One change before two, or a dtype and its twin would each be changed for the other.
        strategies = (*retypings, *rank_strategies(node))
        for more, strategy in itertools.product(range(depth + 1), strategies):
            trial = Graph(node.inputs, strategy(Builder(constants.RULES), node))
            if all(self._is_served(new, node, more) for new in trial.nodes if new.op is node.op):
                yield strategy

    def _is_served(self, new: Node, old: Node, depth: int) -> bool:
        if self.support.emitter(new):
            return True
        if _kind(new) == _kind(old):
            return False
        rules = self.support.lowerings.get(new.op, ())
        if any(condition.objection(new) is None for condition, _ in rules):
            return True
        # One change may not be enough, but two of the same sort never help.
        retyped = new.data_dtype != old.data_dtype
        return depth > 0 and retyped and any(rank_strategies(new)) and any(self._workable(new, 0))


def _kind(node: Node) -> tuple:
    """What a refusal holds for. It outlives the node, which is rebuilt when an operand changes."""
    attrs = tuple(item for item in node.attrs.items() if not isinstance(item[1], Graph))
    return node.op, tuple((x.types, x.op is CONSTANT) for x in node.inputs), attrs
