"""Finding the user's line in a stack that also passes through JAX and model libraries."""

import dataclasses
import functools
import os
import sysconfig
import traceback
from types import CodeType
from typing import Any

from outjax.errors import Source
from outjax.frontend import compat

_LIBRARIES = (
    *("jax", "jaxlib", "numpy", "flax", "equinox", "haiku", "optax", "diffrax", "lineax"),
    *("optimistix", "numpyro", "chex", "jaxtyping", "einops", "keras", "optree", "tensorflow"),
)
_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_KERAS_FOLDER = f"{os.sep}keras{os.sep}"


@functools.lru_cache(maxsize=4096)
def is_users(file: str) -> bool:
    _, installed, rest = file.rpartition("-packages" + os.sep)
    if file.startswith((_OWN_FOLDER, "<frozen")):
        return False
    if installed:
        return rest.partition(os.sep)[0] not in _LIBRARIES
    return not file.startswith(sysconfig.get_path("stdlib"))


@functools.lru_cache(maxsize=4096)
def _source_at(code: CodeType, file: str, offset: int) -> Source:
    line = next((n for start, end, n in code.co_lines() if start <= offset < end), None)
    return Source(file, line or code.co_firstlineno, code.co_qualname.rpartition("<locals>.")[2])


def source_of(eqn: Any, caller: Source | None = None) -> Source | None:
    """An equation inside a library's function takes its caller's line.

    A Keras model may run no line of the user's. Its layer's own then carries the layer's name.
    """
    source, in_layer = caller, None
    for code, offset in compat.frames(eqn):
        # JAX caches traces, so frames beyond the start of this one may be of an earlier call.
        if code.co_name.startswith("trace_to_jaxpr"):
            break
        if is_users(code.co_filename):
            source = _source_at(code, code.co_filename, offset)
            break
        if in_layer is None and code.co_name == "call" and _KERAS_FOLDER in code.co_filename:
            in_layer = _source_at(code, code.co_filename, offset)
    source = source or in_layer
    scope = "/".join(
        filter(None, (caller.scope if caller else "", str(eqn.source_info.name_stack)))
    )
    return dataclasses.replace(source, scope=scope) if source and source.scope != scope else source


def source_of_error(error: BaseException) -> Source | None:
    """The user's innermost line below the frame that caught the error.

    In a backward pass, it is that of the op being differentiated, which JAX attaches as the cause.
    """
    if type(error.__cause__).__name__ == "JaxStackTraceBeforeTransformation":
        error = error.__cause__ or error
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if is_users(frame.f_code.co_filename):
            return Source(frame.f_code.co_filename, line, frame.f_code.co_name)
    return None
