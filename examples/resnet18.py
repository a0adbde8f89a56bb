"""Export a pretrained Flax ResNet-18, run the files, and compare them with `jax.jit`.

Needs flax, huggingface-hub and safetensors. Writes TFLite too if the `tflite` extra is installed.
"""

import argparse
import importlib.util
import os
import statistics
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
from flax import nnx

import outjax

REPOSITORY = "timm/resnet18.a1_in1k"
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def conv(inputs, outputs, size, stride, rngs):
    kernel = size, size
    return nnx.Conv(inputs, outputs, kernel, stride, padding=size // 2, use_bias=False, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, inputs, outputs, stride, rngs):
        self.conv1 = conv(inputs, outputs, 3, stride, rngs)
        self.bn1 = nnx.BatchNorm(outputs, rngs=rngs)
        self.conv2 = conv(outputs, outputs, 3, 1, rngs)
        self.bn2 = nnx.BatchNorm(outputs, rngs=rngs)
        projection = conv(inputs, outputs, 1, stride, rngs), nnx.BatchNorm(outputs, rngs=rngs)
        self.downsample = nnx.Sequential(*projection) if stride > 1 else None

    def __call__(self, x):
        y = self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x)))))
        return nnx.relu(y + (x if self.downsample is None else self.downsample(x)))


class ResNet18(nnx.Module):
    """Normalised RGB images to the logits of ImageNet's 1,000 classes."""

    def __init__(self, rngs):
        def stage(inputs, outputs, stride):
            first = Block(inputs, outputs, stride, rngs)
            return nnx.Sequential(first, Block(outputs, outputs, 1, rngs))

        self.conv1 = conv(3, 64, 7, 2, rngs)
        self.bn1 = nnx.BatchNorm(64, rngs=rngs)
        self.layer1 = stage(64, 64, 1)
        self.layer2 = stage(64, 128, 2)
        self.layer3 = stage(128, 256, 2)
        self.layer4 = stage(256, 512, 2)
        self.fc = nnx.Linear(512, 1000, rngs=rngs)

    def __call__(self, images):
        x = nnx.relu(self.bn1(self.conv1(images)))
        x = nnx.max_pool(x, (3, 3), (2, 2), padding=((1, 1), (1, 1)))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(jnp.mean(x, axis=(1, 2)))


def build(weight):
    """The model in evaluation mode, given `weight(path, shape)` for each of its arrays."""
    structure, state = nnx.split(nnx.eval_shape(lambda: ResNet18(nnx.Rngs(0))))
    for path, variable in nnx.to_flat_state(state):
        variable.set_value(jnp.asarray(weight(path, variable.shape), jnp.float32))
    model = nnx.merge(structure, state)
    model.eval()
    return model


def pretrained():
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    tensors = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    names = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}

    def weight(path, shape):
        tensor = tensors[".".join(str(names.get(key, key)) for key in path if key != "layers")]
        # PyTorch puts the output channel first, and Flax last.
        return tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T

    return build(weight)


def built_in():
    """The same network with seeded random weights."""
    rng = np.random.default_rng(0)

    def weight(path, shape):
        if path[-1] == "kernel":
            return rng.standard_normal(shape, np.float32) / np.sqrt(np.prod(shape[:-1]))
        return rng.uniform(-0.1, 0.1, shape) + (path[-1] in ("scale", "var"))

    return build(weight)


def normalise(pixels):
    """A batch of one from 224 × 224 RGB bytes."""
    return (np.asarray(pixels, np.float32)[None] / 255 - MEAN) / DEVIATION


def read_image(path):
    if path is None:
        return normalise(np.random.default_rng(0).integers(0, 256, (224, 224, 3)))
    from PIL import Image, ImageOps

    return normalise(ImageOps.fit(Image.open(path).convert("RGB"), (224, 224)))


def open_onnx(path):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda images: session.run(None, {"images": images})[0]


def open_tflite(path):
    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(str(path), num_threads=os.cpu_count()).get_signature_runner()
    return lambda images: runner(images=images)["logits"]


def milliseconds(run, images):
    times = []
    for _ in range(20):
        start = time.perf_counter()
        run(images)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--built-in", action="store_true", help="random weights, with no download")
    parser.add_argument("--image", type=Path, help="a picture to classify (needs pillow)")
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the files")
    options = parser.parse_args(arguments)
    try:
        images = read_image(options.image)
    except OSError as error:
        parser.error(f"cannot read the picture: {error}")
    try:
        model = built_in() if options.built_in else pretrained()
    except OSError as error:
        sys.exit(
            f"Cannot download {REPOSITORY} from the Hugging Face Hub ({type(error).__name__}).\n"
            "Without a network, pass --built-in for the same model with random weights."
        )

    program = outjax.trace(model, (images,), output_names=["logits"])
    targets = [("ONNX Runtime", "resnet18.onnx", open_onnx)]
    if importlib.util.find_spec("ai_edge_litert"):
        targets.append(("LiteRT", "resnet18.tflite", open_tflite))
    options.out.mkdir(parents=True, exist_ok=True)
    jitted = jax.jit(lambda images: model(images))
    runners = {"jax.jit": lambda images: np.asarray(jitted(images))}
    for runtime, name, open_file in targets:
        print(program.save(options.out / name), end="\n\n")
        runners[runtime] = open_file(options.out / name)

    expected = runners["jax.jit"](images)
    print(f"{'':14}{'time':>10}{'largest error':>16}{'top class':>12}")
    for runtime, run in runners.items():
        logits = run(images)
        error = np.abs(logits - expected).max()
        print(f"{runtime:14}{milliseconds(run, images):7.1f} ms{error:16.1e}{logits.argmax():12}")


if __name__ == "__main__":
    main()
