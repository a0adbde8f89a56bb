"""`implementation="cudnn"`: the attention that the fused kernel computes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from outjax.errors import Refusal

_HEADS_FIRST = 1  # of the layouts


def _attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array,
    query_lengths: Array,
    key_lengths: Array,
    *packing: Array,
    scale: float,
    dropout_rate: float,
    mask_type: Any,
    layout: int,
    sliding_window_length: int | None,
    is_training: bool,
    score_mod: Any = None,
    **_: Any,
) -> list[Array]:
    """An operand that is not used is an empty vector."""
    is_causal, is_padded = (word in mask_type.name for word in ("CAUSAL", "PADDING"))
    lacking = {
        "a gradient or a residual": is_training,
        "dropout": dropout_rate > 0,
        "ALiBi or a score_mod": mask_type.name == "ALIBI" or score_mod is not None,
        "packed or paged sequences": any(x.shape != (0,) for x in packing),
        "a window but no causal mask": sliding_window_length is not None and not is_causal,
    }
    remedy = 'Export it with implementation="xla".'
    for feature in filter(lacking.get, lacking):
        raise Refusal(f"cuDNN's attention has no definition with {feature}.", remedy)

    def tokens_first(x: Array) -> Array:
        return jnp.swapaxes(x, 1, 2) if layout == _HEADS_FIRST else x

    result = jax.nn.dot_product_attention(
        tokens_first(query),
        tokens_first(key),
        tokens_first(value),
        bias if bias.ndim > 1 else None,
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=query_lengths if is_padded else None,
        key_value_seq_lengths=key_lengths if is_padded else None,
        local_window_size=(sliding_window_length - 1, 0) if sliding_window_length else None,
    )
    return [tokens_first(result)]


DEFINITIONS = {"dot_product_attention_fwd": _attention}
