"""A plan as a program: its control flow, and how it is divided into functions."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from outjax.codegen import arrays, kernels, schedules
from outjax.codegen.arrays import Array, Counter, Variable, View
from outjax.codegen.blocking import blocked
from outjax.codegen.kernels import Kernel, Plan, Step
from outjax.codegen.loops import indices
from outjax.codegen.loops.builder import Builder
from outjax.codegen.loops.indices import Index
from outjax.codegen.loops.ir import Block, Buffer, Call, Fail, Function, Program, Storage, Value
from outjax.codegen.lower import butterflies, elementwise, products, reductions
from outjax.codegen.lower.bytes import byte_tile, lower_byte_product
from outjax.codegen.lower.chains import Chain, chained, lower_chain
from outjax.codegen.lower.reader import Reader, Vector
from outjax.codegen.lower.state import loop_with_state
from outjax.codegen.machine import Machine
from outjax.ir.sizes import estimated_size
from outjax.ir.types import BOOL

# Compilers take more than linear time over one function, so a long one is cut at this many values.
_LONGEST_FUNCTION = 1500
_MOST_UNROLLED = 400  # values that the trips of a short loop may take, written out
_LEAST_SHARED_WORK = 1 << 11  # of a kernel that gets a function, which equal kernels share
_LEAST_PARALLEL_WORK = 1 << 17
# In a deep network the calls cost nothing beside the products, and its layers are alike.
_DEEP_KERNELS, _DEEP_MEAN_WORK, _LEAST_SHARED_WHEN_DEEP = 400, 1 << 14, 1 << 6


@dataclass
class _Shared:
    machine: Machine
    least_shared_work: int
    functions: dict[str, Function] = field(default_factory=dict)  # by their kernel's text
    lengths: dict[Step, int] = field(default_factory=dict)
    numbers: Any = field(default_factory=itertools.count)

    def length(self, step: Step) -> int:
        """About how many values a step becomes."""
        if step not in self.lengths:
            if isinstance(step, Kernel):
                vectors = -(-estimated_size(step.value.shape) // self.machine.lanes(4))
                each = 1 + step.value.weight + len(step.value.views)
                self.lengths[step] = min(vectors, 16) * each
            else:
                bodies = kernels.bodies_of(step).values()
                inside = sum(self.length(inner) for body in bodies for inner in body)
                self.lengths[step] = inside * (self.unrolled(step, inside) or 1) + 1
        return self.lengths[step]

    def unrolled(self, step: Step, inside: int) -> int:
        """A loop's trips if they are written out, which lets its indices become constants."""
        if not isinstance(step, kernels.Repeat) or type(step.count) is not int:
            return 0
        is_short = step.count * inside <= _MOST_UNROLLED and not self.machine.for_size
        return step.count if is_short or step.count == 1 else 0


class _Lowering:
    """Of one function. Counters of its callers become parameters as they are asked for."""

    def __init__(self, shared: _Shared, caller: "_Lowering | None" = None) -> None:
        self.shared, self.caller, self.b = shared, caller, Builder(shared.machine)
        self.counters: dict[Counter, Index] = {}
        self.captured: dict[Value, Value] = {}  # each parameter's value in the caller
        self.is_threaded: bool = caller.is_threaded if caller else False

    def locate(self, variable: Variable) -> Index:
        if isinstance(variable, View):
            return indices.variable(self.b.convert(self.scalar(variable), self.b.machine.index))
        if variable not in self.counters:
            assert self.caller, "a counter is used outside its loop"
            outer = self.caller.locate(variable)
            if not isinstance(outer, int):
                parameter = self.b.parameter()
                self.captured[parameter] = self.caller.b.value(outer)
                outer = indices.variable(parameter)
            self.counters[variable] = outer
        return self.counters[variable]

    def scalar(self, array: Array) -> Value:
        return Reader(self.b, self.locate).read(array, Vector(()))

    def steps(self, steps: Sequence[Step]) -> None:
        if sum(map(self.shared.length, steps)) <= _LONGEST_FUNCTION:
            for step in chained(steps, self.b.machine):
                self._step(step)
            return
        pending = chained(steps, self.b.machine)[::-1]
        while pending:
            part = _Lowering(self.shared, self)
            while pending and part.b.count < _LONGEST_FUNCTION:
                part._step(pending.pop())
            function = part.function("part", values=[*part.captured])
            self.b.scope.statements.append(Call(function, (), [*part.captured.values()]))
            self.b.scope.forget(part.b.scope.written)

    def function(self, kind: str, **parameters: Any) -> Function:
        name = f"{kind}{next(self.shared.numbers)}"
        return Function(name, Block(self.b.scope.statements), **parameters)

    def _step(self, step: Step | Chain) -> None:
        b = self.b
        match step:
            case Chain(maps):
                is_large = sum(map(kernels.work, maps)) >= _LEAST_PARALLEL_WORK
                is_parallel = is_large and b.machine.workers > 1 and not self.is_threaded
                lower_chain(Reader(b, self.locate), step, is_parallel)
            case kernels.Repeat():
                self._repeat(step)
            case kernels.Loop(test, condition, body, typical_trips):

                def holds() -> Value:
                    self.steps(test)
                    return self.scalar(condition)

                b.repeat_while(holds, lambda: self.steps(body), typical_trips)
            case kernels.Branch(condition, on_true, on_false):
                flag = self.scalar(condition)
                b.branch(flag, lambda: self.steps(on_true), lambda: self.steps(on_false))
            case kernels.Failure(code):
                b.scope.statements.append(Fail(code))
            case kernels.Carry(target, value):
                ends = value.views[0].buffer, target.buffer
                b.branch(b.make("apart", (), ends, BOOL, 1), lambda: self._call(step))
            case _ if kernels.work(step) >= self.shared.least_shared_work:
                self._call(step)
            case _:
                self._kernel(step)

    def _repeat(self, step: kernels.Repeat) -> None:
        b, was_threaded = self.b, self.is_threaded
        is_parallel = step.worker is not None and b.machine.workers > 1 and step.count != 1

        def trip(index: Index) -> None:
            self.counters[step.counter] = index
            if step.worker:
                worker = b.pinned("worker", (), None, b.machine.index, 1) if is_parallel else None
                self.counters[step.worker] = indices.variable(worker) if worker else 0
            self.steps(step.body)

        self.is_threaded = was_threaded or is_parallel
        inside = sum(map(self.shared.length, step.body))
        if not is_parallel and (trips := self.shared.unrolled(step, inside)):
            for index in range(trips):
                trip(index)
        else:
            count = self.locate(step.count) if isinstance(step.count, View) else b.size(step.count)
            if is_parallel or inside > _LONGEST_FUNCTION:
                b.each(count, trip, is_parallel=is_parallel)
            else:
                loop_with_state(b, count, trip, step.body)
        self.is_threaded = was_threaded

    def _call(self, kernel: Kernel) -> None:
        """The kernel as a function of its buffers and of where its views start."""
        buffers: dict[Buffer, Buffer] = {}
        starts: dict[Counter, Value] = {}
        reader = Reader(self.b, self.locate)

        def abstracted(view: View) -> View:
            source, layout = view.source, view.layout
            if isinstance(source, Buffer):
                source = buffers.setdefault(
                    source, Buffer(view.dtype, source.size, Storage.PARAMETER)
                )
            if layout.terms:
                starts[start := Counter()] = self.b.value(reader.position(view, ()))
                layout = layout._replace(offset=0, terms=((start, 1),))
            return View(source, view.dtype, layout)

        general = kernels.with_arrays(kernel, lambda x: arrays.with_views(x, abstracted))
        sizes = [buffer.size for buffer in buffers]
        key = f"{kernels.format_steps([general])} {sizes} {self.is_threaded}"
        if key not in self.shared.functions:
            callee = _Lowering(self.shared, self)
            values = [callee.b.parameter() for _ in starts]
            callee.counters = dict(zip(starts, map(indices.variable, values)))
            callee._kernel(general)
            written = [general.target.buffer]
            parameters = {"buffers": [*buffers.values()], "values": values, "written": written}
            self.shared.functions[key] = callee.function(
                type(kernel).__name__.lower(), **parameters
            )
        self.b.scope.statements.append(
            Call(self.shared.functions[key], [*buffers], [*starts.values()])
        )
        self.b.scope.forget([kernel.target.buffer])

    def _kernel(self, kernel: Any) -> None:
        machine = self.b.machine
        lower: Callable[..., None]
        schedule: Any
        if isinstance(kernel, kernels.ByteProduct):
            lower, schedule = lower_byte_product, byte_tile(kernel, machine)
        elif isinstance(kernel, kernels.Product):
            lower, (kernel, schedule) = products.lower_product, blocked(kernel, machine)
        elif isinstance(kernel, kernels.Reduce):
            kernel, schedule, _ = schedules.reduction_schedule(schedules.merged(kernel), machine)
            lower = reductions.lower_reduction
        elif isinstance(kernel, kernels.RunningSum) and schedules.lanes_along(kernel, machine):
            kernel, schedule = schedules.merged(kernel), schedules.lanes_along(kernel, machine)
            lower = elementwise.lower_long_running_sum
        elif isinstance(kernel, kernels.Map) and (found := schedules.transposing(kernel, machine)):
            lower, (kernel, schedule) = elementwise.lower_transposition, found
        else:
            kernel, schedule, _ = schedules.tiled(schedules.merged(kernel), machine)
            lower = _ELEMENTWISE[type(kernel)]
        is_large = kernels.work(kernel) >= _LEAST_PARALLEL_WORK
        reader = Reader(self.b, self.locate)
        reader.prepare(kernel.target, [*kernels.views_of(kernel)])
        lower(reader, kernel, schedule, is_large and machine.workers > 1 and not self.is_threaded)


_ELEMENTWISE: Mapping[type, Callable[..., None]] = {
    kernels.Map: elementwise.lower_map,
    kernels.Carry: elementwise.lower_map,
    kernels.Pack: elementwise.lower_map,
    kernels.RunningSum: elementwise.lower_running_sum,
    kernels.Butterfly: butterflies.lower_butterfly,
    kernels.Transform: elementwise.lower_transform,
}


def lower_plan(plan: Plan, machine: Machine) -> Program:
    works = [kernels.work(step) for step in plan.steps if isinstance(step, Kernel)]
    is_deep = len(works) >= _DEEP_KERNELS and sum(works) >= _DEEP_MEAN_WORK * len(works)
    main = _Lowering(_Shared(machine, _LEAST_SHARED_WHEN_DEEP if is_deep else _LEAST_SHARED_WORK))
    main.steps(plan.steps)
    function = Function("main", Block(main.b.scope.statements))
    return Program(function, plan.inputs, plan.outputs, plan.sizes, machine.index)
