import json

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from examples import language_model
from tests.support import assert_same

WIDTH, HIDDEN, VOCABULARY, LAYERS = 64, 96, 2048, 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny Llama checkpoint with tied embeddings, laid out as on the Hub."""
    folder = tmp_path_factory.mktemp("llama")
    config = {
        "hidden_size": WIDTH,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_hidden_layers": LAYERS,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000,
    }
    layer = {
        "input_layernorm": (WIDTH,),
        "post_attention_layernorm": (WIDTH,),
        **{f"self_attn.{part}_proj": (WIDTH, WIDTH) for part in "qo"},
        **{f"self_attn.{part}_proj": (WIDTH // 2, WIDTH) for part in "kv"},
        **{f"mlp.{part}_proj": (HIDDEN, WIDTH) for part in ("gate", "up")},
        "mlp.down_proj": (WIDTH, HIDDEN),
    }
    shapes = {"embed_tokens": (VOCABULARY, WIDTH), "norm": (WIDTH,)}
    shapes |= {f"layers.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}
    rng = np.random.default_rng(0)
    weights = {
        f"model.{name}.weight": rng.standard_normal(shape, np.float32) / 8 + (len(shape) == 1)
        for name, shape in shapes.items()
    }
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()

    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def test_decoding_from_the_cache_equals_reading_the_whole_prompt(folder):
    model, prompt = language_model.Llama(folder, context=8), np.int32([[3, 1, 4, 1, 5]])
    prefill, decode = jax.jit(model.prefill), jax.jit(model.decode)
    _, *cache = prefill(prompt[:, :4])
    assert_same(decode(prompt[:, 4:], 4, *cache), prefill(prompt))


def test_each_runtime_gives_jax_tokens_from_one_copy_of_the_weights(folder, tmp_path, capsys):
    room = "--context", "512"  # enough for the files to read only the part in use
    language_model.main(["w5 w9 w2", "--model", str(folder), "--out", str(tmp_path), *room])

    assert capsys.readouterr().out.count("32 of 32 equal to JAX's") == 4
    weights = (folder / "model.safetensors").stat().st_size
    files = [file for file in tmp_path.iterdir() if file.suffix in (".onnx", ".tflite")]
    sizes = [file.stat().st_size for file in files]
    assert len(sizes) == 3
    assert "may share the memory of keys" in (tmp_path / "language_model.h").read_text()
    assert max(sizes) < 1.25 * weights


def test_a_prompt_that_overflows_the_cache_is_refused(folder):
    with pytest.raises(SystemExit, match="need --context"):
        language_model.main(["--model", str(folder), "--context", "16"])
