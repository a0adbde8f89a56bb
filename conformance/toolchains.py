"""Running a C file as a program: under sanitizers, as C++, and on emulated processors."""

import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from outjax.errors import RunError
from outjax.files.signature import MAIN
from outjax.targets.c.header import c_type
from outjax.targets.c.runner import Interface

_STRICT = "-O2 -Wall -Wextra -Werror"
_SANITIZED = "-O1 -Wall -Werror -fsanitize=address,undefined -fno-sanitize-recover=all"
CORTEX_M4 = "arm-none-eabi-gcc -mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16"


class Toolchain(NamedTuple):
    compiler: str
    emulator: str = ""
    machine: str = "generic"


TOOLCHAINS = {
    "gcc": Toolchain(f"gcc -std=c99 -pedantic {_STRICT} -march=native"),
    "gcc-sse2": Toolchain(f"gcc -std=c99 {_STRICT}"),
    "gcc-avx2": Toolchain(f"gcc {_STRICT} -march=x86-64-v3"),
    "gcc-openmp": Toolchain(f"gcc {_STRICT} -march=native -fopenmp"),
    "gcc-portable": Toolchain(f"gcc -std=c99 -pedantic {_STRICT} -DOUTJAX_PORTABLE"),
    "gcc-sanitized": Toolchain(f"gcc {_SANITIZED} -fsanitize=float-cast-overflow -march=native"),
    "g++": Toolchain(f"g++ -x c++ {_STRICT} -march=native"),
    "clang": Toolchain(f"clang -std=c99 {_STRICT} -march=native"),
    "clang++": Toolchain(f"clang++ -x c++ {_STRICT} -march=x86-64-v3"),
    "aarch64": Toolchain(f"aarch64-linux-gnu-gcc {_STRICT} -static", "qemu-aarch64"),
    "cortex-m4": Toolchain(
        f"{CORTEX_M4} {_STRICT} --specs=rdimon.specs -Wl,--section-start=.vectors=0",
        "qemu-system-arm -M mps2-an386 -nographic -monitor none -semihosting -kernel",
        "cortex-m",
    ),
}
# Each array has its own allocation of just its size, so that a sanitizer sees any overrun.
_MAIN = """\
#define _POSIX_C_SOURCE 200112L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "%(header)s"

#ifdef __thumb__
#include <malloc.h>
#define posix_memalign(p, alignment, size) !(*(p) = memalign(alignment, size))
void _start(void);
static void reset(void) { *(volatile int *)0xE000ED88 |= 0xF << 20; _start(); } /* FPU on */
static void fault(void) { abort(); }
__attribute__((used, section(".vectors")))
static void (*const vectors[])(void) = {(void (*)(void))0x20400000, reset, fault, fault};
#endif

static void *arrays[%(count)d + 1];

int main(void)
{
    static const size_t sizes[] = {%(sizes)s};
    const size_t scratch = %(name)s_scratch_bytes(%(free)s);
    FILE *file = fopen("inputs.bin", "rb");
    int n, code;
    for (n = 0; n < %(count)d; n++) {
        arrays[n] = malloc(sizes[n] + !sizes[n]);
        if (n < %(inputs)d && fread(arrays[n], 1, sizes[n], file) != sizes[n]) return 1;
    }
    if (fclose(file) || posix_memalign(&arrays[n], 64, scratch)) return 1;
    memset(arrays[n], 0xFF, scratch);
    code = %(name)s(%(arguments)s);
    file = fopen("outputs.bin", "wb");
    fwrite(&code, sizeof code, 1, file);
    for (n = %(inputs)d; n < %(count)d; n++) fwrite(arrays[n], 1, sizes[n], file);
    return fclose(file);
}
"""


def shell(command: Sequence[str | Path], folder: Path) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RunError(f"{command[0]} gives {done.returncode}: {done.stderr[:2000]}")
    return done.stdout


def run_with(name: str, path: Path, inputs: Sequence[np.ndarray], function: str = MAIN) -> list:
    toolchain, interface, folder = TOOLCHAINS[name], Interface(path, function), path.parent
    arrays, outputs, free = interface.arguments(*inputs)
    ports = (*interface.signature.inputs, *interface.signature.outputs)
    pointers = [f"({c_type(port)} *)arrays[{n}]" for n, port in enumerate(ports)]
    fields = {
        "header": path.with_suffix(".h").name,
        "name": interface.name,
        "inputs": len(arrays),
        "count": len(ports),
        "sizes": ", ".join(str(x.nbytes) for x in (*arrays, *outputs)),
        "free": ", ".join(map(str, free)),
        "arguments": ", ".join([*pointers, *map(str, free), "arrays[n]"]),
    }
    (folder / "caller.c").write_text(_MAIN % fields)
    (folder / "inputs.bin").write_bytes(b"".join(x.tobytes() for x in arrays))
    shell([*toolchain.compiler.split(), "caller.c", path.name, "-o", "caller", "-lm"], folder)
    shell([*toolchain.emulator.split(), "./caller"], folder)
    with (folder / "outputs.bin").open("rb") as file:
        interface.check(int.from_bytes(file.read(4), "little"))
        return [np.frombuffer(file.read(y.nbytes), y.dtype).reshape(y.shape) for y in outputs]
