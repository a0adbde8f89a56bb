"""Keras picks its back end as it is imported, and other tests have it on TensorFlow."""

import contextlib
import importlib
import os
import sys
from unittest import mock

import numpy as np

from tests.support import normal

_imported = {}


def _take_out():
    names = [name for name in sys.modules if name.partition(".")[0] == "keras"]
    return {name: sys.modules.pop(name) for name in names}


@contextlib.contextmanager
def keras_on_jax():
    """A second copy of Keras, which stands in for the first meanwhile."""
    others = _take_out()
    sys.modules.update(_imported)
    try:
        with mock.patch.dict(os.environ, KERAS_BACKEND="jax"):
            yield importlib.import_module("keras")
    finally:
        _imported.update(_take_out())
        sys.modules.update(others)


def random_like(x, seed):
    """Vectors are positive, since some are variances."""
    values = normal(*x.shape, seed=seed) * 0.3
    return values if x.ndim > 1 else np.abs(values) + 0.1


def with_random_weights(model):
    model.set_weights([random_like(w, n) for n, w in enumerate(model.get_weights())])
    return model
