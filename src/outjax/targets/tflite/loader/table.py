"""The table of TFLite builtins.

A rule's keywords are the builtin's options in snake case, with a subgraph for each index of one.
`context.step.details` is the first output's dtype.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from outjax.loading.graphs import Rules

RULES = Rules()

# These are both builtins and what another builtin may fuse.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "RELU": jax.nn.relu,
    "RELU6": jax.nn.relu6,
    "RELU_N1_TO_1": lambda x: jnp.clip(x, -1, 1),
    "TANH": jnp.tanh,
}
