"""Errors meant for users, and the source lines that they point at."""

import importlib
import linecache
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import ModuleType
from typing import NamedTuple

_MOST_LISTED = 5


@dataclass(frozen=True)
class Source:
    """A line of the user's code."""

    file: str
    line: int
    function: str
    scope: str = field(default="", compare=False)  # of `jax.named_scope`, and Flax's modules

    @property
    def label(self) -> str:
        """How a file names what came from here."""
        return re.sub(r"[<>]", "", f"{self.scope}/{self.function}/{self}".lstrip("/"))

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    def describe(self) -> str:
        code = linecache.getline(self.file, self.line).strip()[:120]
        return f"at {self} in {self.function}" + (f":  {code}" if code else "")


class Problem(NamedTuple):
    """What went wrong, where, and what to do about it."""

    cause: str
    source: Source | None = None
    remedy: str = ""

    def __str__(self) -> str:
        lines = [self.cause, self.source.describe() if self.source else "", self.remedy]
        return "\n  ".join(line for line in lines if line)


class OutjaxError(Exception):
    """The base of every error that outjax raises for its users."""


class UsageError(OutjaxError, ValueError):
    """An argument or option is wrong."""


class TraceError(OutjaxError):
    """JAX could not trace the function."""


class MismatchError(OutjaxError):
    """A written file does not give JAX's answers."""


class RunError(OutjaxError):
    """A runtime refused a file, or crashed on it."""


class UnsupportedOpError(OutjaxError):
    """The program holds ops that the target cannot compute faithfully."""

    @classmethod
    def listing(cls, problems: Iterable[Problem]) -> "UnsupportedOpError":
        distinct = [str(problem) for problem in dict.fromkeys(problems)]
        if len(distinct) == 1:
            return cls(distinct[0])
        lines = [f"{len(distinct)} ops cannot be exported.", *distinct[:_MOST_LISTED]]
        if len(distinct) > _MOST_LISTED:
            lines.append(f"... and {len(distinct) - _MOST_LISTED} more.")
        return cls("\n".join(lines))


class Refusal(Exception):
    """Raised by a rule or definition that cannot serve a node; the caller adds the user's line."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause)
        self.cause, self.remedy = cause, remedy

    def at(self, source: Source | None) -> Problem:
        return Problem(self.cause, source, self.remedy)


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise OutjaxError(
            f"This needs {module.partition('.')[0]}, which cannot be imported ({error}).\n"
            f'  Install the extra: pip install "outjax[{extra}]"'
            f' (in a checkout: pip install ".[{extra}]")'
        ) from None
