"""The host processor, and turning LLVM assembly into code that it runs."""

import functools
import itertools
import threading
from typing import Any, NamedTuple

from outjax.errors import Refusal, require

ENTRY = "kernel"

_lock = threading.Lock()
_library_numbers = itertools.count()


class Host(NamedTuple):
    llvm: Any
    target_machine: Any
    linker: Any
    is_x86: bool
    vector_bytes: int


class MachineCode(NamedTuple):
    address: int
    library: Any  # unloads the code when it is collected


@functools.cache
def host() -> Host:
    llvm = require("llvmlite.binding", "jit")
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    target_machine = llvm.Target.from_triple(triple).create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=features.flatten(), opt=1, jit=True
    )
    vector_bytes = 64 if features.get("avx512f") else 32 if features.get("avx") else 16
    linker = llvm.create_lljit_compiler(suppress_errors=True)
    return Host(llvm, target_machine, linker, triple.startswith("x86_64"), vector_bytes)


def assemble(assembly: str) -> MachineCode:
    """Loops arrive fused and vectorised, so LLVM's slow optimiser has nothing to add."""
    with _lock:
        llvm, target_machine, linker, *_ = host()
        with llvm.create_context() as context, llvm.parse_assembly(assembly, context) as module:
            module.triple = target_machine.triple
            module.data_layout = str(target_machine.target_data)
            module.verify()
            image = target_machine.emit_object(module)
        builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
        try:
            library = builder.export_symbol(ENTRY).link(linker, f"outjax{next(_library_numbers)}")
        except RuntimeError as error:
            raise Refusal(f"The kernel needs a routine that this process lacks: {error}") from None
    return MachineCode(library[ENTRY], library)
