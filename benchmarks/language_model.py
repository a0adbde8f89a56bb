"""Speed and perplexity of the example's language model beside llama.cpp, on one thread."""

import argparse
import functools
import itertools
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import jax
import numpy as np
import scipy.special

from benchmarks import llama_peer, runners
from benchmarks.tables import publish, table
from benchmarks.timing import time_in_turn
from examples import language_model

PAGE = "language-model.md"
RUNTIMES = {"c": "C", **runners.RUNTIMES}
PEER = "llama.cpp"
PROMPT, POSITION, TEXT = 64, 96, 512  # in tokens
ROOM, LITTLE_ROOM = 2048, 128


class File(NamedTuple):
    runtime: str
    stored: str
    variant: object  # the cache's room, or whether the peer uses flash attention


def our_files(model, types, prompt, folder):
    """Each with its size, and its `prefill` and `decode`."""
    openers = {
        "c": functools.partial(language_model.open_c, model=model),
        "onnx": language_model.open_onnx,
        "tflite": language_model.open_tflite,
    }
    for format, stored in itertools.product(RUNTIMES, types):
        path = folder / f"{format}_{stored}_{model.context}" / f"model.{format}"
        if not path.parent.exists():
            path.parent.mkdir()
            language_model.export(model, prompt, path, check=False, quantize=stored)
        size = max(file.stat().st_size for file in path.parent.iterdir() if file.suffix != ".so")
        yield File(RUNTIMES[format], stored, model.context), (size, *openers[format](path, 1))


def peer_files(model, folder):
    for stored, has_flash in itertools.product(llama_peer.TYPES, (False, True)):
        source, path = folder / "float32.gguf", folder / f"{stored}.gguf"
        if not source.exists():
            llama_peer.write(model, source)
        if not path.exists():
            llama_peer.quantize(source, path, stored)
        functions = llama_peer.open_file(path, ROOM, has_flash)
        yield File(PEER, stored, has_flash), (path.stat().st_size, *functions)


def step(decode, text, position, keys, values):
    tokens = text[:, position : position + 1]
    return decode(tokens=tokens, position=np.array(position, np.int32), keys=keys, values=values)


def perplexity(prefill, decode, text):
    """Of the tokens after the prompt, which are fed one at a time."""
    (logits, *cache), losses = prefill(tokens=text[:, :PROMPT]), []
    for position in range(PROMPT, text.size):
        losses.append(-scipy.special.log_softmax(logits[0])[text[0, position]])
        logits, *cache = step(decode, text, position, *cache)
    return f"{np.exp(np.mean(losses)):.2f}"


def speeds(files, text):
    """Tokens a second for the prompt, and for one more token."""
    prompts, steps = {}, {}
    for file, (_, prefill, _) in files.items():
        if file.variant != LITTLE_ROOM:
            prompts[file] = functools.partial(prefill, tokens=text[:, :PROMPT])
    reading = {file: PROMPT / seconds for file, seconds in time_in_turn(prompts, 9).items()}
    for file, (_, prefill, decode) in files.items():
        _, *cache = prefill(tokens=text[:, :POSITION])
        steps[file] = functools.partial(step, decode, text, POSITION, *cache)
    return reading, {file: 1 / x for file, x in time_in_turn(steps, 21, 0.06).items()}


def measure(folder):
    checkpoint = language_model.find_model(language_model.REPOSITORY)
    ids = language_model.read_tokenizer(checkpoint).encode(" ".join(topics["objects"].split())).ids
    text, files = np.int32([ids[:TEXT]]), {}
    # The cache matters most beside the smallest weights.
    for room, types in (ROOM, llama_peer.TYPES), (LITTLE_ROOM, ["int4"]):
        model = language_model.Llama(checkpoint, room)
        files.update(our_files(model, types, text[:, :PROMPT], folder))
    model = language_model.Llama(checkpoint, TEXT)
    files.update(peer_files(model, folder))
    reading, decoding = speeds(files, text)
    rows = []
    for stored, (peer_type, _) in llama_peer.TYPES.items():
        peers = [file for file in files if file[:2] == (PEER, stored)]
        best = [max(speed[file] for file in peers) for speed in (reading, decoding)]
        for runtime in RUNTIMES.values():
            file = File(runtime, stored, ROOM)
            size, *functions = files[file]
            pairs = zip((reading[file], decoding[file]), best)
            cells = [f"{own:.0f} ({own / peer:.2f}×)" for own, peer in pairs]
            with_little_room = decoding.get(File(runtime, stored, LITTLE_ROOM))
            cells.append(f"{with_little_room:.0f}" if with_little_room else "")
            rows.append([runtime, stored, f"{size / 1e6:.0f} MB", *cells])
            rows[-1].append(perplexity(*functions, text))
        size, *functions = files[peers[0]]
        cells = *(f"{speed:.0f}" for speed in best), "", perplexity(*functions, text)
        rows.append([PEER, peer_type, f"{size / 1e6:.0f} MB", *cells])
    jitted = jax.jit(model.prefill), jax.jit(model.decode)
    rows.append(["`jax.jit`", "float32", "", "", "", "", perplexity(*jitted, text)])
    header = ["Prompt", "Decoding", f"Decoding with room for {LITTLE_ROOM}", "Perplexity"]
    return table(["Runtime", "Type", "Size", *header], rows)


def main():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.language_model", description=__doc__
    )
    parser.add_argument("--folder", type=Path, help="keep the files here, and reuse those there")
    kept = parser.parse_args().folder
    runners.use_one_thread()
    with tempfile.TemporaryDirectory() as temporary:
        (folder := kept or Path(temporary)).mkdir(exist_ok=True)
        figures = measure(folder)
    machine = f"{runners.describe_machine()} {PEER} is that of {llama_peer.VERSION}."
    publish(PAGE, "speed", f"{figures}\n\n{machine}")


if __name__ == "__main__":
    main()
