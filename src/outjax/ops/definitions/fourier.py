"""Fourier transforms of any length, as products with small matrices.

The transforms of one axis work on real and imaginary parts, so a target may emit its own kernel.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax.ir import Dim, Shape, Type
from outjax.ir.types import U32
from outjax.ops.declare import defined_op, primitive
from outjax.ops.definitions.axes import as_index, positions
from outjax.ops.indexing import lookup

Parts = tuple[Array, Array]

_LONGEST_DIRECT = 64  # longer transforms are split into factors
_LONGEST_DIRECT_PRIME = 160  # beyond it, the matrix outweighs Bluestein's three transforms
_LARGEST_TABLE = 2**16  # of unit roots in one constant: enough for a length of 2048


def unit_roots(exponents: np.ndarray, order: int, dtype: np.dtype) -> tuple[np.ndarray, ...]:
    """The parts of exp(-2πi exponents / order)."""
    angles = exponents % order * (-2 * np.pi / order)
    return tuple(np.round(part, 16).astype(dtype) for part in (np.cos(angles), np.sin(angles)))


def _times(x: Parts, y: tuple[np.ndarray, ...]) -> Parts:
    return x[0] * y[0] - x[1] * y[1], x[0] * y[1] + x[1] * y[0]


def _matrix(length: Dim, count: Dim, dtype: np.dtype) -> tuple:
    """The first `count` columns of the transform."""
    if isinstance(length, int):
        return unit_roots(np.outer(np.arange(length), np.arange(count)), length, dtype)
    exponents = lax.iota(U32, length)[:, None] * lax.iota(U32, count) % jnp.asarray(length, U32)
    angles = exponents.astype(dtype) * (-2 * np.pi / jnp.asarray(length).astype(dtype))
    return jnp.cos(angles), jnp.sin(angles)


def _factor(length: Dim) -> int:
    """Where to split a transform: its largest factor up to the square root, or 1 not to."""
    if not isinstance(length, int) or length <= _LONGEST_DIRECT:
        return 1
    return next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)


def _transform(re: Array, im: Array | None, count: Dim) -> Parts:
    """The first `count` frequencies of the last axis. A real signal has no `im`."""
    *batch, length = re.shape
    if (inner := _factor(length)) > 1:
        if length * inner <= _LARGEST_TABLE and length // inner <= _LONGEST_DIRECT_PRIME:
            return _in_two_products(re, im, count, inner)
        # Cooley and Tukey: transform the columns of a matrix, twist, and transform its rows.
        outer = length // inner
        first, second = (x if x is None else x.reshape(*batch, outer, inner).mT for x in (re, im))
        assert first is not None
        twist = unit_roots(np.outer(np.arange(inner), np.arange(outer)), length, re.dtype)
        re, im = _times(_transform(first, second, outer), twist)
        rows = _transform(re.mT, im.mT, -(-count // outer))
        re, im = (lax.collapse(x.mT, len(batch))[..., :count] for x in rows)
        return re, im
    if isinstance(length, int) and length > _LONGEST_DIRECT_PRIME:
        return _bluestein(re, jnp.zeros_like(re) if im is None else im, count)
    cos, sin = _matrix(length, count, re.dtype)
    if im is None:
        return re @ cos, re @ sin
    return re @ cos - im @ sin, re @ sin + im @ cos


def _real_form(exponents: np.ndarray, order: int, dtype: np.dtype) -> np.ndarray:
    """Matrices of unit roots as real ones, with the axes `[..., part, row, part, column]`."""
    cos, sin = unit_roots(exponents, order, dtype)
    return np.stack([np.stack([cos, -sin], -2), np.stack([sin, cos], -2)], -4)


def _in_two_products(re: Array, im: Array | None, count: int, inner: int) -> Parts:
    """One Cooley-Tukey step, with the twist inside the second matrices and the batch last.

    Nothing has to move between the products, and the result is put in order by whole rows.
    """
    *batch, length = re.shape
    outer, signals = length // inner, math.prod(batch)
    parts = [re] if im is None else [re, im]
    # A real signal's upper frequencies are the conjugates of its lower ones.
    kept = outer // 2 + 1 if im is None and count <= length // 2 + 1 else outer
    first = _real_form(np.outer(np.arange(kept), np.arange(outer)), outer, re.dtype)
    first = first.swapaxes(0, 1)[:, :, : len(parts)].reshape(2 * kept, -1)
    frequencies = np.arange(kept)[:, None] + outer * np.arange(inner)
    second = _real_form(frequencies[..., None] * np.arange(inner), length, re.dtype)
    if kept < outer:
        second[:, 1][frequencies > length // 2] *= -1

    x = jnp.concatenate(parts, -1).reshape(signals, len(parts) * length).T
    x = first @ x.reshape(len(parts) * outer, inner * signals)
    x = second.reshape(kept, 2 * inner, 2 * inner) @ x.reshape(kept, 2 * inner, signals)
    wanted = np.arange(count, dtype=np.int32)
    source = np.where(wanted % outer < kept, wanted, length - wanted)
    rows = source % outer * 2 * inner + source // outer
    re, im = (lookup(lax.collapse(x, 0, 2), rows + part, axis=0) for part in (0, inner))
    return re.T.reshape(*batch, count), im.T.reshape(*batch, count)


def _bluestein(re: Array, im: Array, count: int) -> Parts:
    """A transform of prime length is a convolution with a chirp, done at a power of two."""
    length = re.shape[-1]
    size = 1 << (2 * length - 2).bit_length()
    squares = np.arange(length, dtype=np.int64) ** 2
    cos, sin = unit_roots(squares, 2 * length, np.dtype(float))
    kernel = np.zeros(size, complex)
    kernel[:length] = kernel[-np.arange(length)] = cos - 1j * sin
    spectrum = np.fft.fft(kernel) / size
    chirp = cos.astype(re.dtype), sin.astype(re.dtype)
    padding = [(0, 0)] * (re.ndim - 1) + [(0, size - length)]
    re, im = (jnp.pad(x, padding) for x in _times((re, im), chirp))
    filter = spectrum.real.astype(re.dtype), spectrum.imag.astype(re.dtype)
    re, im = _times(complex_dft(re, im), filter)
    im, re = (part[..., :count] for part in complex_dft(im, re))
    return _times((re, im), tuple(part[:count] for part in chirp))


@defined_op(lambda re, im: [re, im])
def complex_dft(re: Array, im: Array) -> Parts:
    """The forward transform of the last axis. Exchanging the parts in and out inverts it."""
    return _transform(re, im, re.shape[-1])


def _half_spectrum(x: Type) -> list[Type]:
    return [x.with_shape((*x.shape[:-1], x.shape[-1] // 2 + 1))] * 2


@defined_op(_half_spectrum)
def real_dft(x: Array) -> Parts:
    """The parts of `rfft(x)`."""
    return _transform(x, None, x.shape[-1] // 2 + 1)


def _along(axes: range, re: Array, im: Array) -> Parts:
    for axis in reversed(axes):  # the contiguous one first
        parts = complex_dft(jnp.moveaxis(re, axis, -1), jnp.moveaxis(im, axis, -1))
        re, im = (jnp.moveaxis(x, -1, axis) for x in parts)
    return re, im


def _real_signal(re: Array, im: Array, length: Dim) -> Array:
    """Unscaled, by Hartley's trick: its own transform's parts sum to what `re + im` holds."""
    here, end = positions(length), as_index(length)
    mirrored = jnp.minimum(here, end - here)
    # The imaginary parts at 0 and at half the length are ignored.
    signs = jnp.where(here == 0, 0, jnp.sign(end - 2 * here)).astype(re.dtype)
    axis = re.ndim - 1
    odd = jnp.where(signs == 0, 0, lookup(im, mirrored, axis=axis) * signs)
    re, im = real_dft(lookup(re, mirrored, axis=axis) + odd)
    return lookup(re, mirrored, axis=axis) + lookup(im, mirrored, axis=axis) * signs


@primitive("fft")
def fft(x: Array, *, fft_type: lax.FftType, fft_lengths: Shape) -> Array:
    axes = range(x.ndim - len(fft_lengths), x.ndim)
    if x.size == 0 or 0 in fft_lengths:
        result = jax.eval_shape(lambda x: lax.fft(x, fft_type, fft_lengths), x)
        return jnp.zeros(result.shape, result.dtype)
    if fft_type == lax.FftType.FFT:
        return lax.complex(*_along(axes, x.real, x.imag))
    if fft_type == lax.FftType.RFFT:
        return lax.complex(*_along(axes[:-1], *real_dft(x)))
    count = jnp.asarray(math.prod(fft_lengths)).astype(x.real.dtype)
    if fft_type == lax.FftType.IFFT:
        im, re = _along(axes, x.imag, x.real)
        return lax.complex(re / count, im / count)
    im, re = _along(axes[:-1], x.imag, x.real)
    return _real_signal(re, im, fft_lengths[-1]) / count
