"""Fourier transforms. A complex number is a last axis of two."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax.ir.sizes import Dim
from outjax.loading.graphs import Context
from outjax.loading.obstacles import expect
from outjax.loading.values import Value, number
from outjax.targets.onnx.loader.reading import dtype_of_code
from outjax.targets.onnx.loader.table import RULES


def _joined(x: Array) -> Array:
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    return x[..., 0] if x.shape[-1] == 1 else lax.complex(x[..., 0], x[..., 1])


def _parts(z: Array, like: Array) -> Array:
    parts = jnp.stack([z.real, z.imag], -1) if jnp.iscomplexobj(z) else z[..., None]
    return parts.astype(like.dtype)


def _fft(x: Array, length: Dim | None, axis: int) -> Array:
    """A real signal's spectrum is mirrored, so half of it is computed."""
    if jnp.iscomplexobj(x):
        return jnp.fft.fft(x, length, axis)
    half, length = jnp.fft.rfft(x, length, axis), length or x.shape[axis]
    mirrored = jnp.flip(lax.slice_in_dim(half, 1, (length + 1) // 2, axis=axis), axis)
    return jnp.concatenate([half, mirrored.conj()], axis)


@RULES.add("DFT", static=(1, 2))
def _load_dft(
    x: Array,
    length: Value = None,
    axis: Value = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    context: Context,
) -> Array:
    default = -2 if context.step.details >= 20 else 1
    along = range(x.ndim)[default if axis is None else number(axis)]
    transforms: Any = [[_fft, jnp.fft.rfft], [jnp.fft.ifft, jnp.fft.irfft]]
    count = None if length is None else number(length)
    return _parts(transforms[inverse][onesided](_joined(x), count, along), x)


@RULES.add("STFT", static=(1, 3), untrained=(2,))
def _load_stft(
    signal: Array, step: Value, window: Value = None, length: Value = None, *, onesided: int = 1
) -> Array:
    size, hop = window.shape[0] if length is None else number(length), number(step)
    samples = signal if signal.ndim == 2 else _joined(signal)
    expect(samples.shape[1], size)
    starts = jnp.arange((samples.shape[1] - size) // hop + 1) * hop
    frames = samples[:, starts[:, None] + jnp.arange(size)]
    spectrum = jnp.fft.fft(frames if window is None else frames * window)
    return _parts(spectrum[..., : size // 2 + 1] if onesided else spectrum, signal)


@RULES.add("MelWeightMatrix", static=range(5))
def _load_mel_weight_matrix(*operands: Value, output_datatype: int = 1) -> np.ndarray:
    bands, length, rate, lowest, highest = map(number, operands)
    low, high = (2595 * np.log10(1 + hertz / 700) for hertz in (lowest, highest))
    mels = low + np.arange(bands + 2) * (high - low) / (bands + 2)
    edges = (length + 1) * 700 * (10 ** (mels / 2595) - 1) // rate
    left, centre, right = edges[:-2], edges[1:-1], edges[2:]
    bins = np.arange(length // 2 + 1)[:, None]
    rising = (bins - left) / np.maximum(centre - left, 1)
    falling = (right - bins) / np.maximum(right - centre, 1)
    weights = np.where(bins == centre, 1, np.maximum(np.minimum(rising, falling), 0))
    return weights.astype(dtype_of_code(output_datatype))
