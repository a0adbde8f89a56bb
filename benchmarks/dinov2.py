"""DINOv2 in plain JAX: a vision transformer whose activations have large outliers."""

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

REPOSITORY = "facebook/dinov2-small"
PATCH, HEAD_SIZE, LAYERS = 14, 64, 12


def pretrained(side=224):
    """From normalised images of this size to the features of every token."""
    weights = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    first, grid = np.split(weights["embeddings.position_embeddings"], [1], axis=1)
    trained, width, count = int(grid.shape[1] ** 0.5), grid.shape[2], side // PATCH
    grid = jax.image.resize(grid.reshape(trained, trained, width), (count, count, width), "cubic")
    positions = np.concatenate([first, np.reshape(grid, (1, -1, width))], axis=1)

    def dense(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(x, name):
        standard = jax.nn.standardize(x, epsilon=1e-6)
        return standard * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def block(x, name):
        h = norm(x, f"{name}.norm1")
        q, k, v = (
            dense(h, f"{name}.attention.attention.{part}").reshape(*x.shape[:2], -1, HEAD_SIZE)
            for part in ("query", "key", "value")
        )
        mixed = jax.nn.dot_product_attention(q, k, v).reshape(x.shape)
        x += (
            dense(mixed, f"{name}.attention.output.dense") * weights[f"{name}.layer_scale1.lambda1"]
        )
        h = jax.nn.gelu(dense(norm(x, f"{name}.norm2"), f"{name}.mlp.fc1"), approximate=False)
        return x + dense(h, f"{name}.mlp.fc2") * weights[f"{name}.layer_scale2.lambda1"]

    def features(images):
        name, layout = "embeddings.patch_embeddings.projection", ("NHWC", "OIHW", "NHWC")
        x = jax.lax.conv_general_dilated(
            images, weights[f"{name}.weight"], (PATCH, PATCH), "VALID", dimension_numbers=layout
        )
        x = x.reshape(len(images), -1, width) + weights[f"{name}.bias"]
        token = jnp.broadcast_to(weights["embeddings.cls_token"], (len(images), 1, width))
        x = jnp.concatenate([token, x], axis=1) + positions
        for layer in range(LAYERS):
            x = block(x, f"encoder.layer.{layer}")
        return norm(x, "layernorm")

    return features
