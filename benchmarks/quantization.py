"""Size, error and speed of quantised ResNet-18 and SmolLM2 files, on one thread."""

import argparse
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import skimage.data
from PIL import Image

import outjax
from benchmarks import runners
from benchmarks.runners import RUNTIMES, duration
from benchmarks.tables import publish, table
from benchmarks.timing import time_in_turn
from examples import language_model, resnet18

PAGE = "quantization.md"
CALIBRATION_PHOTOS = "astronaut", "coffee", "hubble_deep_field", "immunohistochemistry"
TEST_PHOTOS = "chelsea", "rocket", "camera", "clock"
CROPS_OF_EACH = 8
PROMPT, STEPS, CONTEXT = "Explain in a few sentences why the sky is blue.", 64, 128


def crops(photos):
    """Batches of one: random squares of scikit-image's photographs."""
    rng = np.random.default_rng(0)
    for name in photos:
        photo = Image.fromarray(getattr(skimage.data, name)()).convert("RGB")
        for _ in range(CROPS_OF_EACH):
            side = min(photo.size) * rng.uniform(0.6, 1)
            left, top = ((size - side) * rng.random() for size in photo.size)
            box = left, top, left + side, top + side
            yield resnet18.normalise(photo.resize((224, 224), box=box))


def size_cells(size, float_size):
    return [f"{size / 1e6:.1f} MB", f"{float_size / size:.2f}×"]


def error_cells(logits, expected):
    """The error in logits, about their mean as softmax sees them, and how often the best agrees."""
    logits, expected = (np.concatenate(x) for x in (logits, expected))
    logits, expected = (x - x.mean(-1, keepdims=True) for x in (logits, expected))
    error = np.linalg.norm(logits - expected) / np.linalg.norm(expected)
    same = np.sum(logits.argmax(-1) == expected.argmax(-1))
    return [f"{100 * error:.3f}%", f"{same} of {len(logits)}"]


def resnet(folder):
    model, images = resnet18.pretrained(), list(crops(TEST_PHOTOS))
    jitted = jax.jit(lambda x: model(x))
    expected = [jitted(x) for x in images]
    program = outjax.trace(model, images[0])
    calibration = [(x,) for x in crops(CALIBRATION_PHOTOS)]
    variants = {
        "float32": {},
        "float16": {"quantize": "float16"},
        "int8": {"quantize": "int8"},
        "int8, calibrated": {"quantize": "int8", "calibration": calibration},
    }
    rows = []
    for format, runtime in RUNTIMES.items():
        paths = {name: folder / f"{index}.{format}" for index, name in enumerate(variants)}
        for name, options in variants.items():
            program.save(paths[name], check=False, **options)
        x = images[0].copy()
        calls = {name: runners.file_call(path, [x]) for name, path in paths.items()}
        seconds = time_in_turn(calls, rounds=9)
        for name, call in calls.items():
            logits = []
            for x[...] in images:
                logits += call()
            sizes = size_cells(paths[name].stat().st_size, paths["float32"].stat().st_size)
            errors = error_cells(logits, expected)
            rows.append([runtime, name, *sizes, *errors, duration(seconds[name])])
    return table(["Runtime", "Type", "Size", "Smaller", "Error", "Same class", "Time"], rows)


def follow(prefill, decode, prompt, tokens):
    """The logits before each of `tokens`, and how many steps `decode` takes a second."""
    logits, keys, values = prefill(tokens=prompt)
    steps, seconds = [np.asarray(logits)], []
    for position, token in enumerate(tokens[:-1], prompt.size):
        inputs = {"tokens": np.int32([[token]]), "position": np.array(position, np.int32)}
        start = time.perf_counter()
        logits, keys, values = decode(**inputs, keys=keys, values=values)
        steps.append(np.asarray(logits))
        seconds.append(time.perf_counter() - start)
    return steps, f"{1 / np.median(seconds):.0f}"


def smollm(folder):
    files = language_model.find_model(language_model.REPOSITORY)
    model = language_model.Llama(files, CONTEXT)
    prompt = language_model.chat(language_model.read_tokenizer(files), PROMPT)
    jitted = jax.jit(model.prefill), jax.jit(model.decode)
    tokens, _ = language_model.generate(*jitted, prompt, STEPS)
    expected, speed = follow(*jitted, prompt, tokens)
    rows = [["`jax.jit`", "float32", "", "", "", "", speed]]
    openers = {"onnx": language_model.open_onnx, "tflite": language_model.open_tflite}
    for format, runtime in RUNTIMES.items():
        path, sizes = folder / f"smollm.{format}", []
        for quantize in None, "float16", "int8":
            language_model.export(model, prompt, path, check=False, quantize=quantize)
            sizes.append(max(file.stat().st_size for file in folder.glob(f"smollm*.{format}")))
            logits, speed = follow(*openers[format](path, threads=1), prompt, tokens)
            cells = *size_cells(sizes[-1], sizes[0]), *error_cells(logits, expected), speed
            rows.append([runtime, quantize or "float32", *cells])
    header = ["Runtime", "Type", "Size", "Smaller", "Error", "Same token", "Tokens a second"]
    return table(header, rows)


def main():
    models = {"resnet": resnet, "smollm": smollm}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantization", description=__doc__)
    parser.add_argument("model", nargs="?", choices=models, help="only this one")
    chosen = parser.parse_args().model
    runners.use_one_thread()
    for name in [chosen] if chosen else models:
        with tempfile.TemporaryDirectory() as folder:
            publish(PAGE, name, models[name](Path(folder)))
    publish(PAGE, "machine", runners.describe_machine())


if __name__ == "__main__":
    main()
