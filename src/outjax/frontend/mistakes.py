"""Short errors for the ways in which tracing a user's function fails."""

import contextlib
from collections.abc import Iterator

import jax

from outjax.errors import OutjaxError, Problem, TraceError
from outjax.frontend.sources import source_of_error

_LONGEST_CAUSE = 500
_TRAINING_ERRORS = (
    "TraceContextError",
    "InvalidRngError",
    "ModifyScopeVariableError",
    "MissingRNGError",
)
_TRAINING_PHRASES = (
    "Dropout requires a key",
    "no `rngs` argument",
    "`deterministic`",
    "different trace level",
)


def _explain(error: Exception) -> tuple[str, str]:
    said = str(error).strip().partition("\n")[0][:_LONGEST_CAUSE]
    if isinstance(error, jax.errors.TracerBoolConversionError):
        return (
            "A Python `if` or `while` tests a traced value, which is unknown until the file runs.",
            "Use jnp.where, lax.cond or lax.while_loop, or close over a fixed value.",
        )
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        return (
            f"Python needs the value of a traced array, unknown until the file runs: {said}",
            "Use jax.numpy on arrays, give sizes as fixed numbers, and close over fixed values.",
        )
    if isinstance(error, jax.errors.InconclusiveDimensionOperation):
        return (
            f"The code compares free sizes, and the answer depends on them: {said}",
            'Bound them, as in constraints=["t <= 128"], or leave that size fixed.',
        )
    if type(error).__name__ in _TRAINING_ERRORS or any(p in said for p in _TRAINING_PHRASES):
        return (
            f"The model changes its state or draws random numbers, as in training mode: {said}",
            "Put it in inference mode: model.eval() in NNX, eqx.nn.inference_mode in Equinox,"
            " deterministic=True and use_running_average=True in Linen. Export an NNX module or"
            " its method, not a closure over it.",
        )
    return f"JAX cannot trace the function. {type(error).__name__}: {said}", ""


@contextlib.contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (OutjaxError, MemoryError):
        raise
    except Exception as error:
        cause, remedy = _explain(error)
        raise TraceError(str(Problem(cause, source_of_error(error), remedy))) from error
