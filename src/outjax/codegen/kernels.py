"""Kernels: fused loop nests as data, which say what is computed and not in which order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from outjax.codegen.arrays import Array, Counter, Expr, Source, View
from outjax.codegen.loops.ir import Buffer
from outjax.ir import Dim, Op, Shape
from outjax.ir.sizes import estimated_size
from outjax.ir.types import dtype_name

_MIXING_WEIGHT = 6  # operations on each element of a transform or a butterfly


@dataclass(frozen=True, eq=False)
class Map:
    """`target = value`, which may read the target only at the element that it writes."""

    target: View
    value: Array


@dataclass(frozen=True, eq=False)
class Pack(Map):
    """A copy for one product alone, in the order in which that reads it."""


@dataclass(frozen=True, eq=False)
class Carry(Map):
    """A copy of a whole input, which is skipped if the caller gave both the same memory."""


@dataclass(frozen=True, eq=False)
class Reduce:
    """`value` has the target's axes and then those to reduce. `epilogue` is what is stored."""

    target: View
    value: Array
    combine: Op
    epilogue: Array

    @property
    def reduced(self) -> Shape:
        return self.value.shape[len(self.target.shape) :]


@dataclass(frozen=True, eq=False)
class Product(Reduce):
    """A large sum of products, whose last two axes are panels and the elements of a panel."""

    has_weights: bool  # as its right factor


BYTE_BLOCK, BYTE_WORDS, BYTE_PANEL = 32, 8, 16


@dataclass(frozen=True, eq=False)
class ByteProduct(Reduce):
    """A matrix in 8 bits times packed weights. Each operand of `value` has a shape of its own."""


@dataclass(frozen=True, eq=False)
class RunningSum:
    """Along the last axis."""

    target: View
    value: Array


@dataclass(frozen=True, eq=False)
class Transform:
    """`matrix @ value @ matrix.T` over the last two axes, as Winograd's convolutions need."""

    target: View
    value: Array
    matrix: np.ndarray
    epilogue: Array


@dataclass(frozen=True, eq=False)
class Butterfly:
    """The Fourier transform of `value * twiddles` along the last axis but one.

    The last axis holds the real and imaginary parts.
    """

    target: View
    value: Array
    twiddles: View | None


@dataclass(frozen=True, eq=False)
class Repeat:
    """With a `worker`, the steps are independent and threads may share them out."""

    counter: Counter
    count: "Dim | View"
    body: Sequence["Step"]
    worker: Counter | None = None


@dataclass(frozen=True, eq=False)
class Loop:
    """For as long as `condition` holds after `test`."""

    test: Sequence["Step"]
    condition: Array
    body: Sequence["Step"]
    typical_trips: int


@dataclass(frozen=True, eq=False)
class Branch:
    condition: Array
    on_true: Sequence["Step"]
    on_false: Sequence["Step"]


@dataclass(frozen=True, eq=False)
class Failure:
    code: int


Kernel: TypeAlias = Map | Reduce | RunningSum | Transform | Butterfly
Step: TypeAlias = Kernel | Repeat | Loop | Branch | Failure


@dataclass
class Plan:
    """A whole function."""

    steps: list[Step]
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    sizes: Sequence[str]


def arrays_of(kernel: Step) -> dict[str, Any]:
    return {name: x for name, x in vars(kernel).items() if isinstance(x, View | Expr)}


def views_of(kernel: Step) -> Iterator[View]:
    return (view for array in arrays_of(kernel).values() for view in array.views)


def with_arrays(kernel: Any, change: Any) -> Any:
    return replace(kernel, **{name: change(x) for name, x in arrays_of(kernel).items()})


def bodies_of(step: Step) -> dict[str, Sequence[Step]]:
    if isinstance(step, Repeat | Loop | Branch):
        return {name: x for name, x in vars(step).items() if isinstance(x, list)}
    return {}


def with_bodies(step: Any, change: Callable[[Sequence[Step]], list[Step]]) -> Any:
    bodies = bodies_of(step)
    return (
        replace(step, **{name: change(body) for name, body in bodies.items()}) if bodies else step
    )


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for body in bodies_of(step).values():
            yield from walk(body)


def work(kernel: Kernel) -> int:
    """About how many scalar operations it takes."""
    epilogue = getattr(kernel, "epilogue", kernel.target)
    each = _MIXING_WEIGHT if isinstance(kernel, Transform | Butterfly) else 1
    computing = estimated_size(kernel.value.shape) * max(kernel.value.weight, 1) * each
    return computing + estimated_size(kernel.target.shape) * epilogue.weight


class Printer:
    """Names things in the order of their appearance, so that equal text means equal code."""

    def __init__(self) -> None:
        self.names: dict[Any, str] = {}

    def _name(self, thing: Any, prefix: str) -> str:
        return self.names.setdefault(thing, f"{prefix}{len(self.names)}")

    def array(self, x: Array) -> str:
        if isinstance(x, Expr):
            if x in self.names:
                return self.names[x]
            operands = ", ".join(map(self.array, x.operands))
            return f"{self._name(x, '$')}={x.op.name}:{dtype_name(x.dtype)}({operands})"
        if not isinstance(x.source, Buffer | Source):
            return f"{x.source!s}:{dtype_name(x.dtype)}"
        name = x.source.value if isinstance(x.source, Source) else self._name(x.source, "b")
        terms = [f"{scale}*{self._variable(variable)}" for variable, scale in x.layout.terms]
        place = " + ".join([str(x.layout.offset), *terms])
        return f"{name}:{dtype_name(x.dtype)}[{place}; {', '.join(map(str, x.layout.strides))}]"

    def _variable(self, x: "Dim | Counter | View") -> str:
        if isinstance(x, Counter):
            return self._name(x, "i")
        return self.array(x) if isinstance(x, View) else str(x)

    def step(self, step: Step) -> Iterator[str]:
        if isinstance(step, Kernel):
            how = (
                step.matrix.tolist()
                if isinstance(step, Transform)
                else getattr(step, "combine", "")
            )
            shapes = f"{list(step.value.shape)} to {list(step.target.shape)}"
            yield f"{type(step).__name__.lower()} {shapes} {how}".rstrip()
            yield from (f"  {name}: {self.array(x)}" for name, x in arrays_of(step).items())
        elif isinstance(step, Repeat):
            where = f" on worker {self._variable(step.worker)}" if step.worker else ""
            yield f"repeat {self._variable(step.counter)} < {self._variable(step.count)}{where}"
        elif isinstance(step, Failure):
            yield f"fail {step.code}"
        else:
            yield f"{type(step).__name__.lower()} {self.array(step.condition)}"
        for name, body in bodies_of(step).items():
            yield f"  {name}:"
            yield from (f"    {line}" for inner in body for line in self.step(inner))


def format_steps(steps: Sequence[Step]) -> str:
    printer = Printer()
    return "\n".join(line for step in steps for line in printer.step(step))
