"""What schedules need to know of a processor."""

from dataclasses import dataclass

import numpy as np

from outjax.ir.types import I32, I64

LINE_BYTES = 64  # of a cache
# Threads that a kernel may use. Each has its own slice of the scratch memory that they write.
_MOST_WORKERS = 16


@dataclass(frozen=True)
class Machine:
    name: str
    vector_bytes: int  # 0 without vectors
    registers: int  # that hold a vector, or without vectors a float
    has_fma: bool = True
    dots_unsigned: bool = False  # its product of bytes takes one factor without a sign
    shuffles_across: bool = True  # any permutation of one vector is cheap
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    index: np.dtype = I64
    workers: int = _MOST_WORKERS
    for_size: bool = False  # short code matters more than speed
    grows_weights: bool = True  # speed is worth transformed weights, which are larger
    has_libm: bool = True  # if not, only sin, cos, pow and fmod of doubles can be called

    def lanes(self, itemsize: int) -> int:
        """Narrower integers are held in lanes of four bytes."""
        return max(1, self.vector_bytes // max(itemsize, 4))


AVX512 = Machine("avx512", 64, 32, l2_bytes=1 << 20, dots_unsigned=True)
AVX2 = Machine("avx2", 32, 16)
SSE2 = Machine("sse2", 16, 16, has_fma=False)
NEON = Machine("neon", 16, 32)
SCALAR = Machine("scalar", 0, 16)
CORTEX_M = Machine("cortex-m", 0, 16, index=I32, workers=1, for_size=True, grows_weights=False)
# Tiles that fill all sixteen of x86's vector registers spill in V8.
WASM = Machine(
    "wasm", 16, 14, has_fma=False, index=I32, workers=1, grows_weights=False, has_libm=False
)
