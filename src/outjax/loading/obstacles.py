"""What an interpreter tells whoever is looking for the sizes that a model takes."""

import contextvars
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import jax

from outjax.errors import OutjaxError, Refusal
from outjax.ir import sizes
from outjax.ir.sizes import Dim
from outjax.loading.values import Value, from_sizes, has_symbols


@dataclass(frozen=True)
class Obstacle:
    """An operator that could not be traced with free sizes. It can be tried at fixed ones."""

    label: str
    operands: Sequence[Value]
    run: Callable[[Sequence[Value]], Any]
    _verdicts: dict[tuple, bool] = field(default_factory=dict)

    @functools.cached_property
    def sizes(self) -> list[Dim]:
        """Those of the operands' axes, and those that operands hold."""
        shapes = [x.flat if has_symbols(x) else getattr(x, "shape", ()) for x in self.operands]
        return list({str(size): size for shape in shapes for size in shape}.values())

    def passes_at(self, variables: Mapping[str, int]) -> bool:
        key = sizes.substitute(tuple(self.sizes), variables)
        if key not in self._verdicts:
            self._verdicts[key] = self._passes([_fixed(x, variables) for x in self.operands])
        return self._verdicts[key]

    def _passes(self, operands: list[Value]) -> bool:
        traced = {n: x for n, x in enumerate(operands) if isinstance(x, jax.ShapeDtypeStruct)}

        def run(arrays: dict[int, Value]) -> None:
            self.run([arrays.get(n, x) for n, x in enumerate(operands)])

        if any(size < 0 for x in traced.values() for size in x.shape):
            return False
        try:
            jax.eval_shape(run, traced)
        except (OutjaxError, Refusal):
            return False
        return True


def _fixed(x: Value, variables: Mapping[str, int]) -> Value:
    if has_symbols(x):
        return from_sizes(sizes.substitute(tuple(x.flat), variables)).reshape(x.shape)
    if isinstance(x, jax.Array):
        return jax.ShapeDtypeStruct(sizes.substitute(x.shape, variables), x.dtype)
    return x


def _noted(error: BaseException | None) -> Any:
    while error is not None and not hasattr(error, "obstacle"):
        error = error.__context__
    return error


def obstacle_behind(error: BaseException) -> Obstacle | None:
    noted = _noted(error)
    return noted and noted.obstacle()


def note_obstacle(error: Exception, make: Callable[[], Obstacle]) -> None:
    """The innermost operator's note stands."""
    if _noted(error) is None:
        error.obstacle = functools.cache(make)  # type: ignore[attr-defined]


class Survey(Protocol):
    def expect(self, larger: Dim, smaller: Dim) -> None: ...

    def rules_out(self, obstacle: Obstacle, is_optional: bool) -> bool: ...


SURVEY: contextvars.ContextVar[Survey | None] = contextvars.ContextVar("survey", default=None)


def expect(larger: Dim, smaller: Dim) -> None:
    """The file's runtime needs `larger >= smaller`, although JAX would go on without."""
    survey = SURVEY.get()
    if survey and not sizes.is_static([larger, smaller]) and not sizes.surely_le(smaller, larger):
        survey.expect(larger, smaller)


def is_certain(error: Exception, is_optional: bool) -> bool:
    """Whether an operator failed for its operands' shapes, at every size that is allowed.

    It `is_optional` if it stands in a branch, and another branch works.
    """
    obstacle, survey = obstacle_behind(error), SURVEY.get()
    if obstacle is None or sizes.is_static(obstacle.sizes):
        return obstacle is not None
    return survey is not None and survey.rules_out(obstacle, is_optional)
