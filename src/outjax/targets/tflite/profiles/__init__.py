"""Narrower tables of rules, for LiteRT's GPU accelerator and for TFLite Micro."""

import functools
from collections.abc import Sequence

from outjax import ops
from outjax.errors import UsageError
from outjax.ir.types import F16
from outjax.passes.pipeline import Backend, Narrowed
from outjax.passes.tune import FOR_INTERPRETERS, Tuning
from outjax.targets.consumers import Consumer
from outjax.targets.profiles import refuse_empty_outputs, refuse_free_sizes, refuse_other_ports
from outjax.targets.protocol import Function
from outjax.targets.tflite import consumers
from outjax.targets.tflite.delegation import delegation_notes
from outjax.targets.tflite.model import Subgraph, all_subgraphs
from outjax.targets.tflite.profiles import gpu, gpu_share, micro, micro_kernels
from outjax.targets.tflite.profiles.arena import arena_bytes
from outjax.targets.tflite.rules import RULES
from outjax.targets.tflite.rules.quantized import ARITHMETIC
from outjax.targets.tflite.versions import runtime_notes


class Profile:
    """The default, which is for LiteRT on a CPU."""

    def backend(self) -> Backend:
        return Backend(
            RULES,
            FOR_INTERPRETERS | Tuning.FOLLOW_CACHES,
            channels_last=True,
            arithmetic=ARITHMETIC,
        )

    def admit(self, functions: Sequence[Function]) -> None:
        """Refuses a file that no rule could make fit."""

    def review(self, functions: Sequence[Function], entries: Sequence[Subgraph]) -> list[str]:
        """The report's notes on what is about to be written, or a refusal."""
        operators = [op for x in all_subgraphs(entries) for op in x.operators]
        return delegation_notes(operators) + runtime_notes(operators)

    def consumers(self) -> list[Consumer]:
        return []


class Gpu(Profile):
    def backend(self) -> Backend:
        return Backend(gpu.gpu_support(), FOR_INTERPRETERS, True, ARITHMETIC)

    def admit(self, functions: Sequence[Function]) -> None:
        refuse_free_sizes(functions, consumers.GPU.name)
        refuse_empty_outputs(functions, consumers.GPU.name)
        refuse_other_ports(functions, gpu.PORT_DTYPES, consumers.GPU.name)

    def review(self, functions: Sequence[Function], entries: Sequence[Subgraph]) -> list[str]:
        return gpu_share.notes(all_subgraphs(entries))

    def consumers(self) -> list[Consumer]:
        return [consumers.GPU]


class Micro(Profile):
    arena: int | None = None  # of the file last reviewed

    def backend(self) -> Backend:
        # Doing all steps of a loop at once saves operators, and costs memory.
        tunings = FOR_INTERPRETERS & ~Tuning.BATCH_STEPS
        return Backend(micro.micro_support(), tunings, True, ARITHMETIC)

    def admit(self, functions: Sequence[Function]) -> None:
        if len(functions) > 1:
            raise UsageError(
                "TFLite Micro runs one function, so a file can have no other, nor a gradient."
            )
        graph = functions[0].graph
        if isinstance(graph, Narrowed) and any(
            x.data_dtype == F16 for x in graph.walk() if x.op is ops.convert
        ):
            raise UsageError(
                'TFLite Micro has no float16. To make a file small, pass quantize="int8".'
            )
        refuse_free_sizes(functions, consumers.MICRO.name)
        refuse_empty_outputs(functions, consumers.MICRO.name)
        refuse_other_ports(functions, micro.PORT_DTYPES, consumers.MICRO.name)

    def review(self, functions: Sequence[Function], entries: Sequence[Subgraph]) -> list[str]:
        [function], [entry] = functions, entries
        operators = [op for x in all_subgraphs(entries) for op in x.operators]
        if any(port.scale for port in (*function.signature.inputs, *function.signature.outputs)):
            micro_kernels.refuse_floats(operators)
        micro_kernels.refuse_missing(operators)
        resolver = micro_kernels.resolver_note(operators)
        self.arena = arena_bytes(entry)
        return [f"TFLite Micro needs a tensor arena of {self.arena} bytes.", resolver]

    def consumers(self) -> list[Consumer]:
        """The check holds the file to the arena that the report gives."""
        if self.arena is None:
            return [consumers.MICRO]
        return [
            consumers.MICRO._replace(
                run=functools.partial(consumers.run_in_micro, arena=self.arena)
            )
        ]


PROFILES = {None: Profile, "gpu": Gpu, "micro": Micro}
