"""Take JAX programs out of JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from outjax.errors import OutjaxError

if TYPE_CHECKING:
    from outjax.frontend.composites import composite
    from outjax.frontend.foreign import register_definition
    from outjax.loading import load
    from outjax.native.function import jit
    from outjax.program import Program, export, trace
    from outjax.report import Report

__all__ = [
    "OutjaxError",
    "Program",
    "Report",
    "composite",
    "export",
    "jit",
    "load",
    "register_definition",
    "trace",
]

# Imported on first use: the command line and the process that runs files start without JAX.
_HOMES = {
    "Program": "program",
    "Report": "report",
    "composite": "frontend.composites",
    "export": "program",
    "jit": "native.function",
    "load": "loading",
    "register_definition": "frontend.foreign",
    "trace": "program",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'outjax' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"outjax.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
