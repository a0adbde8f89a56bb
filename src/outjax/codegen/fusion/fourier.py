"""Fourier transforms by Stockham's method: a pass of butterflies for each factor of the length.

Before a pass, a signal is `done` frequencies of each of `rest` interleaved signals. Vectors run
along `rest` at first and, after one transposition, along `done`.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from outjax.codegen.arrays import Array, Position, View, item, permute, reshape
from outjax.codegen.fusion.blocks import shared_out
from outjax.codegen.fusion.region import Region
from outjax.codegen.fusion.table import RULES
from outjax.codegen.kernels import Butterfly
from outjax.ir import Data, Dim, Node, Type
from outjax.ir.sizes import estimated_size, is_symbolic
from outjax.ir.types import F32, F64
from outjax.ops.definitions.fourier import complex_dft, real_dft, unit_roots
from outjax.passes.legalise.support import dtypes, requires

_RADICES = (8, 4, 2, 3, 5, 7, 11, 13)
_SHORTEST_ALONE = 128  # a shorter signal fills vectors only together with others
_FEWEST_TOGETHER = 8
_LONGEST_CACHED = 1 << 13


def _radices(length: Dim) -> list[int] | None:
    if is_symbolic(length) or length < 2:
        return None
    found = []
    for radix in _RADICES:
        while length % radix == 0:
            found.append(radix)
            length //= radix
    # The largest go at both ends, so that both halves have a long axis for vectors.
    found.sort(reverse=True)
    return found[::2] + found[1::2][::-1] if length == 1 else None


def _suits(*shape: Dim) -> bool:
    is_wide = estimated_size(shape[:-1]) >= _FEWEST_TOGETHER
    return bool(_radices(shape[-1])) and (is_wide or shape[-1] >= _SHORTEST_ALONE)


def _twiddles(region: Region, shape: tuple, dtype: np.dtype) -> View | None:
    _, done, _, radix, _ = shape
    if done == 1:
        return None
    table = unit_roots(np.outer(np.arange(radix), np.arange(done)), done * radix, dtype)
    return permute(region.constant(Data(np.stack(table))), (None, 2, None, 1, 0), shape)


def _allocate(region: Region, shape: tuple, dtype: np.dtype, order: list[int]) -> View:
    """With its axes in this order in memory."""
    memory = region.allocate(Type(tuple(shape[axis] for axis in order), dtype))
    return permute(memory, np.argsort(order).tolist())


def _transform(region: Region, parts: list[Array], result: View, is_together: bool) -> None:
    """From parts `[signals, length]` to `[signals, length, part]`."""
    (signals, length), dtype, radices = parts[0].shape, result.dtype, _radices(parts[0].shape[1])

    def allocate(shape: tuple, *inner: int) -> View:
        order = [len(shape) - 1, *((*inner, 0) if is_together else (0, *inner))]
        return _allocate(region, shape, dtype, order)

    x, done, is_turned = allocate((signals, 1, length, 2), 1, 2), 1, False
    for n, part in enumerate(parts):
        region.store(item(x, [n], 3), permute(part, (0, None, 1)))
    for radix in radices or ():
        rest = length // (done * radix)
        if not (is_turned or is_together) and done > 1 and done >= rest:
            turned, is_turned = allocate(x.shape, 2, 1), True
            region.store(turned, x)
            x = turned
        shape, following = (signals, done, rest, radix, 2), (signals, done * radix, rest, 2)
        y = (
            reshape(result, following)
            if rest == 1
            else allocate(following, *((2, 1) if is_turned else (1, 2)))
        )
        source = permute(reshape(x, (signals, done, radix, rest, 2)), (0, 1, 3, 2, 4))
        target = permute(reshape(y, (signals, radix, done, rest, 2)), (0, 2, 3, 1, 4))
        region.steps.append(Butterfly(target, source, _twiddles(region, shape, dtype)))
        x, done = y, done * radix


@RULES.emits(
    complex_dft,
    when=dtypes(F32, F64) & requires("small factors", lambda node: _suits(*node.inputs[0].shape)),
)
def _emit_complex_dft(region: Region, node: Node, re: Array, im: Array) -> list[Array]:
    *batch, length = re.shape
    shape = (signals := math.prod(batch), length)
    parts = [region.reshaped(x, shape) for x in (re, im)]
    are_columns = all(view.layout.strides[0] == 1 for view in parts[0].views)
    is_together = length < _SHORTEST_ALONE or (
        are_columns and estimated_size([signals]) >= _FEWEST_TOGETHER
    )
    result = _allocate(region, (*shape, 2), re.dtype, [2, 1, 0] if is_together else [2, 0, 1])
    if not is_together and length <= _LONGEST_CACHED:

        def one(inner: Region, n: Position) -> None:
            *given, own = (
                permute(item(x, [n]), (None, *range(len(x.shape) - 1))) for x in (*parts, result)
            )
            _transform(inner, given, own, is_together)

        shared_out(region, signals, one)
    else:
        _transform(region, parts, result, is_together)
    return [reshape(item(result, [n], 2), re.shape) for n in (0, 1)]


def _has_even_length(node: Node) -> bool:
    *batch, length = node.inputs[0].shape
    return bool(_radices(length)) and length % 2 == 0 and _suits(*batch, length // 2)


@RULES.lowers(real_dft, when=dtypes(F32, F64) & requires("an even length", _has_even_length))
def _lower_real_dft(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Even and odd samples are the parts of one signal, and symmetry tells their spectra apart."""
    length = x.shape[-1]
    parts = complex_dft(x[..., ::2], x[..., 1::2])
    re, im = (jnp.concatenate([z, z[..., :1]], -1) * 0.5 for z in parts)
    cos, sin = unit_roots(np.arange(length // 2 + 1), length, x.dtype)
    odd_re, odd_im = im + im[..., ::-1], re[..., ::-1] - re
    even_re, even_im = re + re[..., ::-1], im - im[..., ::-1]
    return even_re + cos * odd_re - sin * odd_im, even_im + cos * odd_im + sin * odd_re
