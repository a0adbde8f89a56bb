"""The code generator: graph -> kernels -> schedules -> loops -> a renderer's language."""

from collections.abc import Sequence

from outjax.codegen.blocking import Packed, pack_products
from outjax.codegen.fusion import plan_kernels, support_for
from outjax.codegen.fusion.region import Context, Region
from outjax.codegen.kernels import Plan, format_steps
from outjax.codegen.loops.ir import Program
from outjax.codegen.loops.memory import plan_memory
from outjax.codegen.loops.printer import format_program
from outjax.codegen.loops.pruning import prune
from outjax.codegen.loops.verifier import verify_program
from outjax.codegen.lower.program import lower_plan
from outjax.codegen.machine import Machine
from outjax.codegen.planes import store_in_planes
from outjax.ir import Graph, Type
from outjax.ir.builder import collector_paused
from outjax.ir.dump import dump
from outjax.passes.pipeline import Backend, prepare
from outjax.passes.tune import Tuning

__all__ = ["Generator", "generate_loops"]


class Generator:
    """Plans the functions of one output, which share their weights."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        tunings = Tuning.BOUND_COUNTERS | Tuning.NARROW_TO_DEMAND | Tuning.FOLD_INTO_WEIGHTS
        tunings |= Tuning.FOLLOW_CACHES
        if not machine.for_size:
            tunings |= Tuning.HOIST_INVARIANTS | Tuning.HOIST_AGAIN
            tunings |= Tuning.UNROLL | Tuning.SPLIT_COMPONENTS
        self.backend = Backend(support_for(machine), tunings, channels_last=True)
        self._context = Context(self.backend.support, machine)
        self._packed: Packed = {}
        self.failures = self._context.failures

    @collector_paused()
    def plan(
        self,
        prepared: Graph,
        arguments: Sequence[Type],
        results: Sequence[Type],
        constraints: Sequence[str] = (),
    ) -> Plan:
        """The types are those that the graph had before it was prepared."""
        plan = plan_kernels(prepared, arguments, results, constraints, self._context)
        packed = pack_products(plan.steps, self._packed, Region(self._context))
        plan.steps = store_in_planes(packed, self.machine)
        dump("kernels", lambda: format_steps(plan.steps), lambda: None)
        return plan

    def plan_function(
        self, optimised: Graph, beside: Sequence[Graph], constraints: Sequence[str]
    ) -> Plan:
        """`beside` holds the graphs of the same file."""
        sides = optimised.inputs, optimised.outputs
        arguments, results = ([x.type for x in side] for side in sides)
        return self.plan(prepare(optimised, self.backend, beside), arguments, results, constraints)


@collector_paused()
def generate_loops(plan: Plan, machine: Machine) -> Program:
    """`machine` may differ from the plan's in its vectors and caches."""
    program = lower_plan(plan, machine)
    prune(program)
    plan_memory(program, machine)
    dump("loops", lambda: format_program(program), lambda: verify_program(program))
    return program
