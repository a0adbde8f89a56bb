"""Short Fourier transforms in registers, of which a long one's passes are made."""

import cmath
import math
from collections.abc import Sequence

from outjax.codegen.arrays import Array
from outjax.codegen.kernels import Butterfly
from outjax.codegen.loops.ir import Value
from outjax.codegen.lower.nests import vectors_of
from outjax.codegen.lower.reader import Reader, Vector
from outjax.codegen.schedules import Tile

Complex = tuple[Value, Value]


def _times(x: Complex, re: Value | float, im: Value | float) -> Complex:
    fma = x[0].builder.fma
    return fma(x[0], re, x[1] * -im), fma(x[0], im, x[1] * re)


def _both(x: Complex, y: Complex, *, turned: bool = False) -> tuple[Complex, Complex]:
    """`x + y` and `x - y`. If `turned`, `y` is first multiplied by -i."""
    if turned:
        return (x[0] + y[1], x[1] - y[0]), (x[0] - y[1], x[1] + y[0])
    return (x[0] + y[0], x[1] + y[1]), (x[0] - y[0], x[1] - y[1])


def _odd(x: Sequence[Complex]) -> list[Complex]:
    """Opposite frequencies share their sums over the sums and differences of opposite samples."""
    count, fma = len(x), x[0][0].builder.fma
    sums, gaps = zip(*(_both(x[n], x[-n]) for n in range(1, count // 2 + 1)))
    results = [(sum((z[0] for z in sums), x[0][0]), sum((z[1] for z in sums), x[0][1]))] * count
    for k in range(1, count // 2 + 1):
        even, odd = x[0], None
        for n, (total, gap) in enumerate(zip(sums, gaps), 1):
            cos, sin = (f(2 * math.pi * n * k / count) for f in (math.cos, math.sin))
            even = fma(total[0], cos, even[0]), fma(total[1], cos, even[1])
            odd = (
                (fma(gap[0], sin, odd[0]), fma(gap[1], sin, odd[1]))
                if odd
                else (gap[0] * sin, gap[1] * sin)
            )
        assert odd
        results[k], results[-k] = _both(even, odd, turned=True)
    return results


def _dft(x: Sequence[Complex]) -> Sequence[Complex]:
    if (count := len(x)) % 2:
        return _odd(x) if count > 1 else x
    pairs = []
    for k, (even, odd) in enumerate(zip(_dft(x[::2]), _dft(x[1::2]))):
        root = cmath.exp(-2j * math.pi * k / count)
        odd = _times(odd, root.real, root.imag) if 4 * k % count else odd
        pairs.append(_both(even, odd, turned=4 * k == count))
    return [pair[half] for half in (0, 1) for pair in pairs]


def lower_butterfly(reader: Reader, kernel: Butterfly, tile: Tile, is_parallel: bool) -> None:
    def read(array: Array, vector: Vector, n: int) -> Complex:
        return reader.read(array, vector.at(n, 0)), reader.read(array, vector.at(n, 1))

    def step(vectors: list[Vector]) -> None:
        for vector in vectors:
            x = [read(kernel.value, vector, n) for n in range(kernel.value.shape[-2])]
            if kernel.twiddles:
                x[1:] = [_times(z, *read(kernel.twiddles, vector, n)) for n, z in enumerate(x) if n]
            for n, parts in enumerate(_dft(x)):
                for part, value in enumerate(parts):
                    reader.write(kernel.target, vector.at(n, part), value)

    vectors_of(reader.b, kernel.target.shape[:-2], tile, step, is_parallel)
