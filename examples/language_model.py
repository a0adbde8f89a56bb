"""Export a Llama-style language model with a KV cache, and generate text in each runtime.

Needs huggingface-hub, safetensors and tokenizers 1. Writes TFLite too if that extra is installed,
and C if there is a compiler.
"""

import argparse
import ctypes
import functools
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
from safetensors.flax import load_file
from tokenizers import Tokenizer

import outjax

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "model.safetensors", "tokenizer.json"]
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
CACHES, OUTPUTS = ["keys", "values"], ["logits", "new_keys", "new_values"]


class Llama:
    """`prefill` reads a prompt and `decode` one more token. Both give logits and the cache.

    The cache is two arrays of shape [layers, batch, context, key-value heads, head size].
    """

    def __init__(self, folder, context):
        self.config = json.loads((folder / "config.json").read_text())
        tensors = load_file(folder / "model.safetensors")
        self.weights = {
            name.removeprefix("model.").removesuffix(".weight"): tensor.astype(jnp.float32)
            for name, tensor in tensors.items()
        }
        self.head_size = self.config["hidden_size"] // self.config["num_attention_heads"]
        self.context = context
        layers, heads = self.config["num_hidden_layers"], self.config["num_key_value_heads"]
        self.cache_shape = layers, 1, context, heads, self.head_size

    def prefill(self, tokens):
        """Logits for the token after a prompt, and the prompt's cache."""
        empty = jnp.zeros(self.cache_shape)
        return self.decode(tokens, 0, empty, empty)

    def decode(self, tokens, position, keys, values):
        """Logits for the token after `tokens`, which start at `position`, and the new cache."""
        positions = position + jnp.arange(tokens.shape[1])
        x = self.weights["embed_tokens"][tokens]
        caches = []
        for layer, cache in enumerate(zip(keys, values)):
            name = f"layers.{layer}"
            h = self.norm(x, f"{name}.input_layernorm")
            mixed, cache = self.attend(h, f"{name}.self_attn", position, positions, cache)
            x = x + mixed
            x = x + self.mlp(self.norm(x, f"{name}.post_attention_layernorm"), f"{name}.mlp")
            caches.append(cache)
        head = "lm_head" if "lm_head" in self.weights else "embed_tokens"
        return self.linear(self.norm(x[:, -1], "norm"), head), *map(jnp.stack, zip(*caches))

    def attend(self, x, name, start, positions, cache):
        q, k, v = (
            self.linear(x, f"{name}.{part}_proj").reshape(*x.shape[:2], -1, self.head_size)
            for part in "qkv"
        )
        keys, values = (
            jax.lax.dynamic_update_slice_in_dim(old, new, start, axis=1)
            for old, new in zip(cache, (self.rotate(k, positions), v))
        )
        visible = jnp.arange(self.context) <= positions[:, None]
        mixed = jax.nn.dot_product_attention(self.rotate(q, positions), keys, values, mask=visible)
        return self.linear(mixed.reshape(x.shape), f"{name}.o_proj"), (keys, values)

    def rotate(self, x, positions):
        rates = self.config["rope_theta"] ** -(np.arange(0, self.head_size, 2) / self.head_size)
        angles = positions[:, None, None] * rates.astype(np.float32)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        first, second = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    def mlp(self, x, name):
        gate = jax.nn.silu(self.linear(x, f"{name}.gate_proj"))
        return self.linear(gate * self.linear(x, f"{name}.up_proj"), f"{name}.down_proj")

    def norm(self, x, name):
        mean_square = jnp.mean(x * x, axis=-1, keepdims=True)
        return x * jax.lax.rsqrt(mean_square + self.config["rms_norm_eps"]) * self.weights[name]

    def linear(self, x, name):
        return jnp.einsum("...i,oi->...o", x, self.weights[name])


def find_model(name):
    """The folder that holds a model's files: `name` itself, or a download from the Hub."""
    from huggingface_hub import hf_hub_download

    if Path(name).is_dir():
        return Path(name)
    paths = [Path(hf_hub_download(name, file)) for file in FILES]
    return paths[0].parent


def read_tokenizer(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json")).compile()


def chat(tokenizer, question):
    return np.int32([tokenizer.encode(CHAT.format(question)).ids])


def export(model, prompt, path, **options):
    """Write both functions: to one file that holds the weights once, or to two ONNX files."""
    cache = np.random.default_rng(0).standard_normal((2, *model.cache_shape), np.float32)
    functions = {"prefill": model.prefill, "decode": model.decode}
    args = {"prefill": (prompt,), "decode": (prompt[:, -1:], np.int32(prompt.size), *cache)}
    shapes = {"prefill": "1, length", "decode": None}
    options["output_names"] = OUTPUTS
    constraints = [f"length <= {model.context}"]
    if path.suffix != ".onnx":
        return [
            outjax.export(functions, args, path, shapes=shapes, constraints=constraints, **options)
        ]
    return [
        outjax.export(
            functions[name],
            args[name],
            path.with_stem(f"{path.stem}_{name}"),
            shapes=shapes[name],
            constraints=constraints if shapes[name] else (),
            **options,
        )
        for name in functions
    ]


# Each `decode` below gives the runtime one array for the old cache and the new. It then writes
# one position, and does not copy the rest. So an opened file holds one conversation at a time.


def open_onnx(path, threads=0):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    reader, stepper = (
        onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
        for file in (path.with_stem(f"{path.stem}_{name}") for name in ("prefill", "decode"))
    )

    def decode(**inputs):
        binding, caches = stepper.io_binding(), [inputs[name] for name in CACHES]
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("logits")
        for name, cache in zip(OUTPUTS[1:], caches):
            binding.bind_ortvalue_output(name, onnxruntime.OrtValue.ortvalue_from_numpy(cache))
        stepper.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy(), *caches

    return lambda **inputs: reader.run(OUTPUTS, inputs), decode


def open_tflite(path, threads=0):
    from ai_edge_litert.compiled_model import CompiledModel
    from ai_edge_litert.options import CpuOptions, Options

    options = Options(cpu_options=CpuOptions(num_threads=threads or os.cpu_count()))
    model = CompiledModel.from_file(str(path), options=options)
    shape = model.get_output_tensor_details("decode")["logits"]["shape"]
    logits = model.create_output_buffer_by_name("decode", "logits")
    caches = {name: model.create_input_buffer_by_name("decode", name) for name in CACHES}

    def run(function, inputs, **arrays):
        for name, array in arrays.items():
            inputs[name] = model.create_input_buffer_by_name(function, name)
            inputs[name].write(array)
        model.run_by_name(function, inputs, dict(zip(OUTPUTS, (logits, *caches.values()))))
        return logits.read(shape[1], np.float32)[None], *caches.values()

    def prefill(tokens):
        model.resize_input_tensor_by_name("prefill", "tokens", tokens.shape)
        return run("prefill", {}, tokens=tokens)

    def decode(tokens, position, **old):
        return run("decode", old, tokens=tokens, position=position)

    return prefill, decode


def open_c(path, threads=0, *, model):
    """The header has the order of the arguments."""
    library = path.resolve().with_suffix(".so")
    build = ["cc", "-O2", "-march=native", "-shared", "-fPIC", path.name, "-o", library, "-lm"]
    if not library.exists() or library.stat().st_mtime <= path.stat().st_mtime:
        subprocess.run(build, cwd=path.parent, check=True)
    functions = ctypes.CDLL(library)
    vocabulary = len(model.weights["embed_tokens"])
    caches = np.empty((2, *model.cache_shape), np.float32)

    def run(name, inputs, *sizes):
        logits, sizes = np.empty((1, vocabulary), np.float32), [*map(ctypes.c_int64, sizes)]
        scratch_bytes = functions[f"{path.stem}_{name}_scratch_bytes"]
        scratch_bytes.restype = ctypes.c_size_t
        block = np.empty(scratch_bytes(*sizes) + 64, np.uint8)
        scratch = block[-block.ctypes.data % 64 :]
        pointers = [x.ctypes for x in (*inputs, logits, *caches)]
        if code := functions[f"{path.stem}_{name}"](*pointers, *sizes, scratch.ctypes):
            raise RuntimeError(f"{name} gives the code {code}, which the header explains.")
        return logits, *caches

    def prefill(tokens):
        return run("prefill", [tokens], tokens.size)

    def decode(tokens, position, keys, values):
        return run("decode", [tokens, position, keys, values])

    return prefill, decode


def generate(prefill, decode, prompt, steps):
    """Greedy tokens, and how many of them `decode` gives a second."""
    logits, keys, values = prefill(tokens=prompt)
    tokens, seconds = [int(np.asarray(logits).argmax())], []
    for position in range(prompt.size, prompt.size + steps - 1):
        start = time.perf_counter()
        logits, keys, values = decode(
            tokens=np.int32([tokens[-1:]]),
            position=np.array(position, np.int32),
            keys=keys,
            values=values,
        )
        tokens.append(int(np.asarray(logits).argmax()))
        seconds.append(time.perf_counter() - start)
    return tokens, 1 / np.median(seconds)


def parse_options(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("prompt", nargs="?", default="Explain in a few sentences why the sky is blue.")
    add("--model", default=REPOSITORY, help=f"a name on the Hub, or a folder with {FILES}")
    add("--steps", type=int, default=32, help="how many tokens to generate")
    add("--context", type=int, default=128, help="how many tokens the cache holds")
    add("--quantize", choices=["float16", "int8", "int4"], help="store the weights in this type")
    add("--out", type=Path, default=Path(), help="the folder for the files")
    options = parser.parse_args(arguments)
    if options.steps < 2:
        parser.error("--steps must be at least 2")
    return options


def main(arguments=None):
    options = parse_options(arguments)
    try:
        folder = find_model(options.model)
        model = Llama(folder, options.context)
    except OSError as error:
        sys.exit(
            f"Cannot get {options.model} ({type(error).__name__}).\n"
            f"Without a network, pass --model with a folder that holds {', '.join(FILES)}."
        )
    tokenizer = read_tokenizer(folder)
    prompt = chat(tokenizer, options.prompt)
    if prompt.size + options.steps > options.context:
        sys.exit(f"This prompt and its answer need --context {prompt.size + options.steps}.")

    targets = [("ONNX Runtime", "language_model.onnx", open_onnx)]
    if importlib.util.find_spec("ai_edge_litert"):
        targets.append(("LiteRT", "language_model.tflite", open_tflite))
    if shutil.which("cc"):
        targets.append(("C", "language_model.c", functools.partial(open_c, model=model)))
    options.out.mkdir(parents=True, exist_ok=True)
    jitted = jax.jit(model.prefill), jax.jit(model.decode)
    results = {"jax.jit": generate(*jitted, prompt, options.steps)}
    for runtime, name, open_file in targets:
        for report in export(model, prompt, options.out / name, quantize=options.quantize):
            print(report, end="\n\n")
        results[runtime] = generate(*open_file(options.out / name), prompt, options.steps)

    expected, _ = results["jax.jit"]
    for runtime, (tokens, speed) in results.items():
        same = np.cumprod(np.equal(tokens, expected)).sum()
        print(f"{runtime}: {speed:.1f} tokens a second, {same} of {len(tokens)} equal to JAX's")
        print(f"  {tokenizer.decode(tokens)!r}")
    if not options.quantize and any(tokens != expected for tokens, _ in results.values()):
        sys.exit("A runtime's tokens differ from JAX's.")


if __name__ == "__main__":
    main()
