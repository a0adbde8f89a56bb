"""Take JAX programs out of JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from outjax.errors import OutjaxError

if TYPE_CHECKING:
    from outjax.dispatch.function import jit
    from outjax.exporting.program import Program, export, trace
    from outjax.exporting.report import Report
    from outjax.frontend.composites import composite
    from outjax.frontend.foreign import register_definition
    from outjax.loading.load import load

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
    "Program": "exporting.program",
    "Report": "exporting.report",
    "composite": "frontend.composites",
    "export": "exporting.program",
    "jit": "dispatch.function",
    "load": "loading.load",
    "register_definition": "frontend.foreign",
    "trace": "exporting.program",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'outjax' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"outjax.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
