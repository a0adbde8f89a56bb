"""Pytrees that may hold TensorFlow's own containers."""

from collections.abc import Mapping
from typing import Any

import jax

from outjax.targets.savedmodel.compat import tf


def _is_tracked(node: Any) -> bool:
    return isinstance(node, tuple) and isinstance(node, tf.__internal__.tracking.Trackable)


def _unwrapped(leaf: Any) -> Any:
    if isinstance(leaf, tuple):
        return plain(getattr(leaf, "__wrapped__", tuple(leaf)))
    if isinstance(leaf, Mapping | list):
        return plain(list(leaf) if isinstance(leaf, list) else dict(leaf))
    return leaf


def plain(nest: Any) -> Any:
    """With ordinary containers for those that `tf.Module` and Keras wrap to track variables."""
    return jax.tree.map(_unwrapped, nest, is_leaf=_is_tracked)
