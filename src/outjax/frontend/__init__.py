"""From a jaxpr to the IR."""

from outjax.frontend import (
    arithmetic,
    calls,
    control,
    exported,
    indexing,
    keys,
    meshes,
    structure,
    windows,
)
from outjax.frontend.importer import expand, import_jaxpr, trace_graph

__all__ = ["expand", "import_jaxpr", "trace_graph"]

_RULE_MODULES = (arithmetic, calls, control, exported, indexing, keys, meshes, structure, windows)
