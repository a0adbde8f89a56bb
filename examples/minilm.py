"""Load a sentence encoder from ONNX, take a training step in JAX, and export it to TFLite.

Needs huggingface-hub, optax, tokenizers 1 and the tflite extra.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import optax
from ai_edge_litert.interpreter import Interpreter
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import outjax

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
TOLERANCE = 1e-4
PAIRS = [
    ("How do I get to the station?", "Turn left after the bridge."),
    ("Is it far to the sea?", "About an hour on foot."),
    ("What should I cook tonight?", "There is still some rice."),
]


def tokenise(tokenizer, sentences):
    rows = [list(tokenizer.encode(sentence).ids) for sentence in sentences]
    ids = np.zeros((len(rows), max(map(len, rows))), np.int32)
    for padded, row in zip(ids, rows):
        padded[: len(row)] = row
    mask = (ids != 0).astype(np.int32)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def compare(title, actual, expected):
    error = float(np.abs(actual - expected).max())
    print(f"{title}: largest difference {error:.1e}")
    if not error <= TOLERANCE:
        raise SystemExit(f"That is more than {TOLERANCE}.")


def train_step(model, tokens):
    """Bring each question closer to its own answer than to the others."""

    @jax.jit
    def loss(weights):
        states = model(**tokens, weights=weights)
        pooled = jnp.sum(states * tokens["attention_mask"][..., None], axis=1)
        unit = pooled / jnp.linalg.norm(pooled, axis=-1, keepdims=True)
        scores = 20 * unit[0::2] @ unit[1::2].T
        labels = jnp.arange(len(scores))
        return optax.softmax_cross_entropy_with_integer_labels(scores, labels).mean()

    optimiser = optax.sgd(1e-3)
    before, gradients = jax.value_and_grad(loss)(model.weights)
    updates, _ = optimiser.update(gradients, optimiser.init(model.weights))
    weights = optax.apply_updates(model.weights, updates)
    print(f"One training step: the loss went from {before:.4f} to {loss(weights):.4f}")
    return weights


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("minilm.tflite"))
    output = parser.parse_args(arguments).out
    source = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    tokens = tokenise(tokenizer, [sentence for pair in PAIRS for sentence in pair])

    model = outjax.load(source)
    session = onnxruntime.InferenceSession(source)
    [expected] = session.run(None, {name: x.astype(np.int64) for name, x in tokens.items()})
    compare("JAX against ONNX Runtime", model(**tokens), expected)

    weights = train_step(model, tokens)

    def tuned(input_ids, attention_mask, token_type_ids):
        return model(input_ids, attention_mask, token_type_ids, weights=weights)

    sizes = {"shapes": ("b, t",) * 3, "constraints": ["t <= 512"]}  # it knows 512 positions
    print(outjax.export(tuned, tuple(tokens.values()), output, **sizes))
    unseen = tokenise(
        tokenizer, ["The file takes any number of sentences, of any length.", "Good."]
    )
    [actual] = Interpreter(str(output)).get_signature_runner()(**unseen).values()
    compare("LiteRT against JAX", actual, tuned(**unseen))


if __name__ == "__main__":
    main()
