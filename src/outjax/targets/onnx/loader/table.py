"""The table of ONNX operators.

A rule's keywords are the operator's attributes. Where a later opset made an attribute an input,
one parameter serves as both. `context.step.details` is the opset. An operator without a rule
runs as the function that the standard defines it by, if there is one.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from outjax.loading.graphs import Rules

_Function = TypeVar("_Function", bound=Callable[..., Any])

RULES = Rules()


def add_microsoft(*names: str, **options: Any) -> Callable[[_Function], _Function]:
    return RULES.add(*(f"com.microsoft.{name}" for name in names), **options)


def add_ml(*names: str, **options: Any) -> Callable[[_Function], _Function]:
    return RULES.add(*(f"ai.onnx.ml.{name}" for name in names), **options)
