"""Weights as constant arrays in the source or, when they are large, in a file that it includes."""

import hashlib
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from outjax.codegen.loops.ir import Buffer
from outjax.codegen.loops.memory import ALIGNMENT
from outjax.codegen.render.c import literal
from outjax.codegen.render.c_vectors import scalar_type
from outjax.files.storage import byte_chunks
from outjax.system.progress import progress

_MOST_IN_SOURCE = 1 << 20  # bytes; compilers read numbers slowly
_MOST_NEAR_CODE = 1 << 30  # x86-64 keeps ordinary data within 2 GB of the code
_INCLUDED = """\
/* The weights are in %(file)s, whose BLAKE2 digest is %(digest)s. */
#ifndef %(macro)s
#define %(macro)s "%(file)s"
#endif
#if !defined(__GNUC__)
#error "The weights are included by the assembler, which needs GCC or Clang."
#elif defined(__APPLE__)
#define OUTJAX_DATA ".const\\n.private_extern %(symbol)s\\n"
#elif defined(_WIN32)
#define OUTJAX_DATA ".section .rdata, \\"dr\\"\\n"
#elif defined(__x86_64__) && %(is_huge)d
#define OUTJAX_DATA ".section .lrodata, \\"al\\"\\n.hidden %(symbol)s\\n"
#else
#define OUTJAX_DATA ".section .rodata\\n.hidden %(symbol)s\\n"
#endif
__asm__(OUTJAX_DATA ".globl %(symbol)s\\n.balign 64\\n%(symbol)s:\\n"
        ".incbin \\"" %(macro)s "\\", 0, %(size)d\\n.text\\n");
extern const unsigned char %(symbol)s[] __asm__("%(symbol)s");"""


class Stored(NamedTuple):
    addresses: dict[Buffer, str]
    source: str
    nbytes: int
    file: str | None


def _array(name: str, data: np.ndarray) -> str:
    values = np.ascontiguousarray(data).reshape(-1)
    is_number = values.dtype.kind in "iu" or (
        values.dtype.itemsize >= 4 and np.isfinite(values).all()
    )
    if not is_number:
        values = values.view(f"u{values.dtype.itemsize}")
    words = [*map(literal, values)]
    rows = (", ".join(words[first : first + 8]) for first in range(0, len(words), 8))
    head = f"static const {scalar_type(values.dtype)} {name}[{values.size}]"
    head += " OUTJAX_ALIGNED OUTJAX_UNUSED = {"
    return "\n".join([head, textwrap.indent(",\n".join(rows), "    "), "};"])


def store_weights(weights: Sequence[Buffer], name: str, folder: Path) -> Stored:
    arrays = {buffer: np.asarray(buffer.data) for buffer in weights}
    total = sum(array.nbytes for array in arrays.values())
    if total <= _MOST_IN_SOURCE:
        names = {buffer: f"outjax_weight{n}" for n, buffer in enumerate(weights)}
        return Stored(names, "\n".join(_array(names[x], arrays[x]) for x in weights), total, None)
    file, symbol, addresses = f"{name}.weights", f"outjax_{name}_weights", {}
    digest = hashlib.blake2b(digest_size=16)
    with (folder / file).open("wb") as stream, progress(f"Writing {file}", total) as advance:
        for buffer, array in arrays.items():
            stream.write(bytes(-stream.tell() % ALIGNMENT))
            addresses[buffer] = f"({symbol} + {stream.tell()})"
            for chunk in byte_chunks(array):
                digest.update(chunk)
                advance(stream.write(chunk))
        size = stream.tell()
    fields = {"file": file, "symbol": symbol, "size": size, "is_huge": size > _MOST_NEAR_CODE}
    fields |= {"macro": f"{name.upper().rstrip('_')}_WEIGHTS", "digest": digest.hexdigest()}
    return Stored(addresses, _INCLUDED % fields, size, file)
