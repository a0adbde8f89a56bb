"""Stream audio in chunks through a noise suppressor that keeps state, in ONNX Runtime and LiteRT.

Needs flax and the tflite extra.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter
from flax import nnx

import outjax

RATE, HOP = 16_000, 128
WINDOW = np.sin(np.pi * np.arange(2 * HOP, dtype=np.float32) / (2 * HOP))
TOLERANCE = 1e-4


class Suppressor(nnx.Module):
    """Turns down each frequency that is near its noise floor. The result is one hop late."""

    def __init__(self):
        self.last_hop = nnx.Variable(jnp.zeros(HOP))
        self.power = nnx.Variable(jnp.ones(HOP + 1))
        self.floor = nnx.Variable(jnp.ones(HOP + 1))
        self.overlap = nnx.Variable(jnp.zeros(HOP))

    def __call__(self, samples):
        hops = jnp.concatenate([self.last_hop[...], samples]).reshape(-1, HOP)
        self.last_hop[...] = hops[-1]
        spectra = jnp.fft.rfft(jnp.hstack([hops[:-1], hops[1:]]) * WINDOW)
        start = self.power[...], self.floor[...]
        (self.power[...], self.floor[...]), gains = jax.lax.scan(track, start, abs(spectra) ** 2)
        frames = jnp.fft.irfft(spectra * gains) * WINDOW
        overlaps = jnp.vstack([self.overlap[...], frames[:, HOP:]])
        self.overlap[...] = overlaps[-1]
        return (frames[:, :HOP] + overlaps[:-1]).ravel()


def track(state, heard):
    """The floor follows the smoothed power down at once, and up slowly."""
    power = 0.7 * state[0] + 0.3 * heard + 1e-12
    floor = jnp.minimum(1.01 * state[1], power)
    return (power, floor), jnp.maximum(1 - 5 * floor / power, 0.05)


def make_clip():
    """Eight notes with rests between them, and the same under hiss."""
    time = np.arange(4 * RATE) / RATE
    pitch = 440 * 2 ** (np.array([0, 2, 4, 5, 7, 5, 4, 2]) / 12)[(2 * time).astype(int)]
    clean = np.sin(2 * np.pi * pitch * time) * np.maximum(-np.sin(4 * np.pi * time), 0) / 2
    return clean, np.float32(clean + np.random.default_rng(0).normal(0, 0.1, time.shape))


def in_onnx_runtime(path, chunks):
    """The caller hands each call's last outputs to the next call."""
    session = onnxruntime.InferenceSession(path)
    names = [port.name for port in session.get_inputs()]
    state = [np.asarray(x) for x in outjax.load(path).initial_state.values()]
    for chunk in chunks:
        result, *state = session.run(None, dict(zip(names, [chunk, *state], strict=True)))
        yield result


def in_litert(path, chunks):
    """The file keeps the state."""
    run = Interpreter(str(path)).get_signature_runner()
    for chunk in chunks:
        yield run(samples=chunk)["output"]


def decibels(clean, noisy):
    return 10 * np.log10(np.sum(clean**2) / np.sum((noisy - clean) ** 2))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the files")
    folder = parser.parse_args(arguments).out
    clean, clip = make_clip()
    # Of one to four hops, as a sound card might deliver them.
    ends = np.cumsum(np.resize([2, 1, 4, 3], len(clip) // HOP)) * HOP
    chunks = np.split(clip, ends[ends < len(clip)])

    model, streamed = Suppressor(), {}
    for name, state, stream in [
        ("suppressor.onnx", "ports", in_onnx_runtime),
        ("suppressor.tflite", "internal", in_litert),
    ]:
        print(outjax.export(model, chunks[0], folder / name, shapes=f"{HOP}*n", state=state))
        streamed[name] = np.concatenate(list(stream(folder / name, chunks)))

    whole = np.asarray(model(clip))  # the exports have left the model as it was
    before, after = decibels(clean, clip), decibels(clean[:-HOP], whole[HOP:])
    print(f"Signal to noise: {before:.1f} dB before, {after:.1f} dB after")
    for name, result in streamed.items():
        error = np.abs(result - whole).max()
        print(f"{name}, {len(chunks)} chunks, against the whole clip in JAX: {error:.1e}")
        if not error < TOLERANCE:
            raise SystemExit(f"{name} differs from JAX by more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
