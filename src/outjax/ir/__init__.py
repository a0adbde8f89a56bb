"""The intermediate representation: typed, immutable, value-numbered graphs."""

from outjax.ir.builder import Builder, Rewrites, Rule, rewrite
from outjax.ir.evaluator import evaluate
from outjax.ir.graph import CONSTANT, INPUT, PART, Data, Graph, Node, Op, Trait
from outjax.ir.printer import format_graph
from outjax.ir.sizes import Dim, Shape
from outjax.ir.types import Type
from outjax.ir.verifier import verify

__all__ = [
    "CONSTANT",
    "INPUT",
    "PART",
    "Builder",
    "Data",
    "Dim",
    "Graph",
    "Node",
    "Op",
    "Rewrites",
    "Rule",
    "Shape",
    "Trait",
    "Type",
    "evaluate",
    "format_graph",
    "rewrite",
    "verify",
]
