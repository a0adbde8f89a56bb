"""Size, error and speed of quantised dense layers, ResNet-18 and DINOv2, on one thread."""

import argparse
import functools
import itertools
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import skimage.data
from PIL import Image

import outjax
from benchmarks import dinov2, runners
from benchmarks.runners import RUNTIMES, duration
from benchmarks.tables import publish, table
from benchmarks.timing import time_in_turn
from examples import resnet18
from outjax.files.signature import MAIN
from outjax.targets.c.runner import Runner

PAGE = "quantization.md"
CALIBRATION_PHOTOS = "astronaut", "coffee", "hubble_deep_field", "immunohistochemistry"
TEST_PHOTOS = "chelsea", "rocket", "camera", "clock"
LAYERS, WIDTH = 4, 4096


def crops(photos, count):
    """Batches of one: random squares of scikit-image's photographs."""
    rng = np.random.default_rng(0)
    for name in photos:
        photo = Image.fromarray(getattr(skimage.data, name)()).convert("RGB")
        for _ in range(count):
            side = min(photo.size) * rng.uniform(0.6, 1)
            left, top = ((size - side) * rng.random() for size in photo.size)
            box = left, top, left + side, top + side
            yield resnet18.normalise(photo.resize((224, 224), box=box))


def logit_cells(logits, expected):
    """The error in logits, about their mean as softmax sees them, and how often the best agrees."""
    logits, expected = (x - x.mean(-1, keepdims=True) for x in (logits, expected))
    error = np.linalg.norm(logits - expected) / np.linalg.norm(expected)
    same = np.sum(logits.argmax(-1) == expected.argmax(-1))
    return {"Error": f"{100 * error:.2f}%", "Same class": f"{same} of {len(logits)}"}


def feature_cells(features, expected):
    cosines = np.vecdot(*(x / np.linalg.norm(x, axis=-1)[..., None] for x in (features, expected)))
    return {"Cosine": f"{cosines.mean():.4f}", "Class token's": f"{cosines[:, 0].mean():.4f}"}


def on_photographs(model, compare, crops_of_each, folder):
    images, jitted = list(crops(TEST_PHOTOS, crops_of_each)), jax.jit(lambda x: model(x))
    expected = np.concatenate([jitted(x) for x in images])
    program = outjax.trace(model, images[0])
    calibration = [(x,) for x in crops(CALIBRATION_PHOTOS, crops_of_each)]
    variants = {
        "float32": {},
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
            results = []
            for x[...] in images:
                results += call()
            cells = compare(np.concatenate(results), expected)
            size = f"{paths[name].stat().st_size / 1e6:.1f} MB"
            rows.append([runtime, name, size, *cells.values(), duration(seconds[name])])
    return table(["Runtime", "Type", "Size", *cells, "Time"], rows)


def resnet(folder):
    return on_photographs(resnet18.pretrained(), logit_cells, 8, folder)


def dino(folder):
    return on_photographs(dinov2.pretrained(), feature_cells, 4, folder)


def dense(folder):
    rng = np.random.default_rng(0)
    layers = [rng.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5 for _ in range(LAYERS)]
    x = rng.standard_normal((1, WIDTH), np.float32)
    program = outjax.trace(lambda x: functools.reduce(lambda h, w: jnp.tanh(h @ w), layers, x), x)
    rows = []
    for format, runtime in {**RUNTIMES, "c": "C"}.items():
        calls, sizes = {}, {}
        for stored in None, "int8", "int4":
            path = folder / f"{format}_{stored}" / f"dense.{format}"
            path.parent.mkdir()
            program.save(path, check=False, quantize=stored)
            sizes[stored] = sum(file.stat().st_size for file in path.parent.iterdir())
            is_c = format == "c"
            calls[stored] = Runner(path, MAIN).bind(x)[0] if is_c else runners.file_call(path, [x])
        seconds = time_in_turn(calls, batch_seconds=0.05)
        cells = (
            (f"{sizes[stored] / LAYERS / WIDTH**2:.2f}", f"{seconds[None] / seconds[stored]:.1f}×")
            for stored in ("int8", "int4")
        )
        rows.append([runtime, duration(seconds[None]), *itertools.chain(*cells)])
    header = [f"int{bits}: {what}" for bits in (8, 4) for what in ("bytes a weight", "speed")]
    return table(["Runtime", "float32", *header], rows)


def main():
    models = {"dense": dense, "resnet": resnet, "dinov2": dino}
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
