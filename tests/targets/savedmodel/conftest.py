import itertools

import pytest
import tensorflow as tf


@pytest.fixture
def restored(tmp_path):
    """Saves a function of tensors and gives back the loaded model, with the function as `f`."""
    numbers = itertools.count()

    def save_and_load(function, *specs, variables=(), custom_gradients=True):
        model = tf.Module()
        model.held = list(variables)
        specs = [
            s if isinstance(s, tf.TensorSpec) else tf.TensorSpec(s.shape, s.dtype) for s in specs
        ]
        model.f = tf.function(function, input_signature=specs, autograph=False)
        path = str(tmp_path / f"model{next(numbers)}")
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=custom_gradients)
        tf.saved_model.save(model, path, options=options)
        return tf.saved_model.load(path)

    return save_and_load
