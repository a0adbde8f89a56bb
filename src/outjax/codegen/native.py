"""The host processor, and turning a program into code that it runs."""

import dataclasses
import functools
import itertools
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from outjax.codegen import machine as machines
from outjax.codegen.loops.ir import Program
from outjax.codegen.loops.memory import ALIGNMENT
from outjax.codegen.machine import Machine
from outjax.codegen.render.llvm import ENTRY, render_llvm
from outjax.errors import Refusal, require

_lock = threading.Lock()
_library_numbers = itertools.count()


class Host(NamedTuple):
    llvm: Any
    target_machine: Any
    linker: Any
    machine: Machine
    description: str  # all that the machine code depends on


class Object(NamedTuple):
    """Machine code that has not been linked, and the weights that it names."""

    image: bytes
    weights: Mapping[str, np.ndarray]


class Linked(NamedTuple):
    address: int
    owner: Any  # unloads the code when it is collected


@functools.cache
def host() -> Host:
    llvm = require("llvmlite.binding", "jit")
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    cpu = llvm.get_host_cpu_name()
    target_machine = llvm.Target.from_triple(triple).create_target_machine(
        cpu=cpu, features=features.flatten(), opt=1, jit=True
    )
    by_feature = {"avx512dq": machines.AVX512, "avx2": machines.AVX2, "sse2": machines.SSE2}
    machine = next((m for name, m in by_feature.items() if features.get(name)), machines.NEON)
    description = f"{triple} {cpu} {features.flatten()} {llvm.llvm_version_info}"
    linker = llvm.create_lljit_compiler(suppress_errors=True)
    return Host(llvm, target_machine, linker, dataclasses.replace(machine, workers=1), description)


def aligned_empty(nbytes: int) -> np.ndarray:
    """Bytes that no vector load finds split across cache lines."""
    block = np.empty(nbytes + ALIGNMENT, np.uint8)
    return block[-block.ctypes.data % ALIGNMENT :][:nbytes]


def assemble(assembly: str) -> bytes:
    """Loops arrive fused and vectorised, so LLVM's slow optimiser has nothing to add."""
    with _lock:
        llvm, target_machine, *_ = host()
        with llvm.create_context() as context, llvm.parse_assembly(assembly, context) as module:
            module.triple = target_machine.triple
            module.data_layout = str(target_machine.target_data)
            module.verify()
            return target_machine.emit_object(module)


def compile_program(program: Program) -> Object:
    names = {buffer: f"weight{n}" for n, buffer in enumerate(program.weights())}
    assembly = render_llvm(program, names, is_x86=host().description.startswith("x86_64"))
    return Object(assemble(assembly), {name: np.asarray(x.data) for x, name in names.items()})


def link(code: Object, entry: str = ENTRY, **addresses: int) -> Linked:
    """The weights are copied, so later changes to them do not show."""
    llvm, _, linker, *_ = host()
    builder = llvm.JITLibraryBuilder().add_object_img(code.image).add_current_process()
    copies = {name: aligned_empty(array.nbytes) for name, array in code.weights.items()}
    for name, array in code.weights.items():
        copies[name].view(array.dtype).reshape(array.shape)[...] = array
        addresses[name] = copies[name].ctypes.data
    for name, address in addresses.items():
        builder.import_symbol(name, address)
    try:
        with _lock:
            library = builder.export_symbol(entry).link(linker, f"outjax{next(_library_numbers)}")
    except RuntimeError as error:
        raise Refusal(f"The kernel needs a routine that this process lacks: {error}") from None
    return Linked(library[entry], (library, copies))
