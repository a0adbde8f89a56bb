"""Short errors for the ways in which tracing a user's function fails."""

import contextlib
import re
import sys
import traceback
from collections.abc import Iterator

import jax

from outjax.errors import OutjaxError, Problem, Refusal, Source, TraceError, UnsupportedOpError
from outjax.frontend.sources import source_of_error
from outjax.ir import Builder, Node

_LONGEST_CAUSE = 500
_BOUND_THEM = 'Bound them, as in constraints=["t <= 128"], or leave that size fixed.'
_TRAINING_ERRORS = (
    "TraceContextError",
    "InvalidRngError",
    "MissingRNGError",
)
_TRAINING_PHRASES = (
    "Dropout requires a key",
    "no `rngs` argument",
    "`deterministic`",
    "different trace level",
)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:_LONGEST_CAUSE]


def root_cause(error: BaseException) -> BaseException:
    """Keras puts an error of its own round one that a layer raises."""
    while getattr(error, "_keras_call_info_injected", False) and error.__context__:
        error = error.__context__
    return error


def _other_keras_backend(error: BaseException) -> str | None:
    """Keras's back end, if that is not JAX and Keras was not called through TensorFlow."""
    frames = traceback.walk_tb(error.__traceback__)
    packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames]
    first = next((name for name in packages if name in ("keras", "tensorflow")), None)
    backend = sys.modules["keras"].backend.backend() if first == "keras" else "jax"
    return None if backend == "jax" else backend


def undecided_size(op: str, error: Exception) -> Refusal:
    return Refusal(f"{op} depends on how free sizes compare: {first_line(error)}", _BOUND_THEM)


def _explain(error: BaseException) -> tuple[str, str]:
    said = first_line(error)
    if isinstance(error, jax.errors.TracerBoolConversionError):
        return (
            "A Python `if` or `while` tests a traced value, which is unknown until the file runs.",
            "Use jnp.where, lax.cond or lax.while_loop, or close over a fixed value.",
        )
    if isinstance(error, jax.errors.UnexpectedTracerError):
        return (
            "A traced array kept in a variable outlives the jit, loop or vmap that made it.",
            "Change state only outside those, or through the model library's own transformations.",
        )
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        return (
            f"Python needs the value of a traced array, unknown until the file runs: {said}",
            "Use jax.numpy on arrays, give sizes as fixed numbers, and close over fixed values.",
        )
    if type(error).__name__ == "ModifyScopeVariableError":
        return (
            f"The model changes a collection that is not mutable: {said}",
            'Give apply mutable=[...], return its result, and pass state="ports". If it is only in'
            " training mode, set use_running_average=True.",
        )
    if type(error).__name__ in _TRAINING_ERRORS or any(p in said for p in _TRAINING_PHRASES):
        return (
            f"The model changes its state or draws random numbers, as in training mode: {said}",
            "Put it in inference mode: model.eval() in NNX, eqx.nn.inference_mode in Equinox,"
            " deterministic=True and use_running_average=True in Linen. To keep its state, call it"
            ' outside jax.jit and jax.vmap, and pass state="ports".',
        )
    return f"JAX cannot trace the function. {type(error).__name__}: {said}", ""


def _source_in_hand(error: Exception) -> Source | None:
    """The user's line for the node that the innermost frame with one was working on."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        for value in frame.f_locals.values():
            if isinstance(value, Node | Builder) and value.source:
                return value.source
    return source_of_error(error)


@contextlib.contextmanager
def faults_explained() -> Iterator[None]:
    """JAX has traced the function, so whatever else goes wrong is a fault or a limit of ours."""
    try:
        yield
    except (OutjaxError, MemoryError, OSError, Warning):
        raise
    except Exception as error:
        if isinstance(error, jax.errors.InconclusiveDimensionOperation):
            refusal = undecided_size("The export", error)
        elif isinstance(error, RecursionError):
            refusal = Refusal("The program is nested too deeply.", "Use lax.switch or a loop.")
        else:
            cause = f"outjax failed on this op ({type(error).__name__}: {first_line(error)})."
            refusal = Refusal(cause, "Please report it. Another spelling may work meanwhile.")
        raise UnsupportedOpError(str(refusal.at(_source_in_hand(error)))) from error


@contextlib.contextmanager
def explained(source: Source | None = None) -> Iterator[None]:
    try:
        yield
    except (OutjaxError, Refusal, MemoryError):
        raise
    except Exception as error:
        cause, remedy = _explain(root := root_cause(error))
        if backend := _other_keras_backend(error):
            cause = f"Keras runs on {backend} here, which JAX cannot trace."
            remedy = "Set KERAS_BACKEND=jax before importing Keras."
        elif root is not error and (layer := re.search(r"calling (\w+)", first_line(error))):
            cause = f"In the Keras layer {layer[1]}: {cause}"
        raise TraceError(Problem(cause, source_of_error(error) or source, remedy)) from error
