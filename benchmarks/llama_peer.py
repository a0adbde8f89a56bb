"""The example's model in llama.cpp, with the example's `prefill` and `decode`.

Needs `pip install gguf llama-cpp-python`, which builds llama.cpp for this processor.
"""

import gguf
import llama_cpp
import numpy as np

TYPES = {
    "int8": ("Q8_0", llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0),
    "int4": ("Q4_0", llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0),
}
VERSION = f"llama-cpp-python {llama_cpp.__version__}"


def write(model, path):
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weights in model.weights.items():
        array = np.asarray(weights)
        if name.endswith(("q_proj", "k_proj")):  # it rotates neighbours, not a head's two halves
            halves = array.reshape(-1, 2, model.head_size // 2, array.shape[1])
            array = halves.swapaxes(1, 2).reshape(array.shape)
        writer.add_tensor(f"{names.get_name(f'model.{name}')}.weight", array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(source, path, stored):
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype, settings.nthread = TYPES[stored][1], 1
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), settings):
        raise RuntimeError(f"llama.cpp cannot quantise {source}")


def open_file(path, context, flash_attention):
    options = {"n_threads": 1, "n_threads_batch": 1, "flash_attn": flash_attention}
    llama = llama_cpp.Llama(str(path), n_ctx=context, verbose=False, **options)

    def decode(tokens, position, keys=None, values=None):
        llama.n_tokens = int(position)
        llama.eval(tokens[0].tolist())
        logits = llama_cpp.llama_get_logits_ith(llama.ctx, -1)
        return np.ctypeslib.as_array(logits, (1, llama.n_vocab())), None, None

    return lambda tokens: decode(tokens, 0), decode
