"""The `ai.onnx.ml` operators of scikit-learn's pipelines, apart from trees."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outjax.errors import Refusal
from outjax.loading import shapes
from outjax.loading.values import Value, is_float, to_jax
from outjax.targets.onnx.loader.table import add_ml

Floats: TypeAlias = Sequence[float] | Array
Ints: TypeAlias = Sequence[int]

# Attributes that training set. They become operands, and so weights.
PARAMETERS = {
    "ai.onnx.ml.LinearClassifier": ("coefficients", "intercepts"),
    "ai.onnx.ml.LinearRegressor": ("coefficients", "intercepts"),
}

_TRANSFORMS: dict[str, Callable[[Array], Array]] = {
    "NONE": lambda scores: scores,
    "LOGISTIC": jax.nn.sigmoid,
    "SOFTMAX": jax.nn.softmax,
    "SOFTMAX_ZERO": lambda scores: jax.nn.softmax(scores, where=jnp.abs(scores) > 1e-7),
}


def transformed(scores: Array, name: str) -> Array:
    if name not in _TRANSFORMS:
        raise Refusal(f"has the post_transform {name}, which runtimes only approximate")
    return _TRANSFORMS[name](scores)


def rows(x: Array) -> Array:
    """A vector is one sample."""
    return jnp.atleast_2d(x if is_float(x.dtype) else x.astype(jnp.float32))


def labels_of(classes: Array, labels: Ints) -> Array:
    return to_jax(np.array(labels, np.int64))[classes.astype(jnp.int32)]


def _floats(values: Floats) -> Array:
    return jnp.asarray(values, jnp.float32)


@add_ml("Scaler")
def _load_scaler(x: Array, *, offset: Floats = (0.0,), scale: Floats = (1.0,)) -> Array:
    return ((x - _floats(offset)) * _floats(scale)).astype(jnp.float32)


@add_ml("Normalizer")
def _load_normalizer(x: Array, *, norm: str = "MAX") -> Array:
    x = x.astype(jnp.float32)
    if norm == "MAX":
        size = jnp.max(x, -1, keepdims=True)
    else:
        size = jnp.linalg.norm(x, {"L1": 1, "L2": 2}[norm], -1, keepdims=True)
    return x / jnp.where(size == 0, 1, size)


@add_ml("Binarizer")
def _load_binarizer(x: Array, *, threshold: float = 0.0) -> Array:
    return (x > threshold).astype(x.dtype)


@add_ml("Imputer")
def _load_imputer(
    x: Array,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Array:
    if not is_float(x.dtype):
        return jnp.where(x == replaced_value_int64, to_jax(np.array(imputed_value_int64s)), x)
    missing = jnp.isnan(x) if np.isnan(replaced_value_float) else x == replaced_value_float
    return jnp.where(missing, _floats(imputed_value_floats), x)


@add_ml("ArrayFeatureExtractor", raw=(0, 1))
def _load_array_feature_extractor(x: Value, indices: Value) -> Value:
    return shapes.take(x[None] if x.ndim == 1 else x, indices.reshape(-1), -1)


@add_ml("FeatureVectorizer")
def _load_feature_vectorizer(*features: Array, inputdimensions: Ints) -> Array:
    flat = (x.reshape(x.shape[0], -1) if x.ndim > 1 else x[None] for x in features)
    fitted = (
        shapes.pad(x.astype(jnp.float32), [(0, 0), (0, width - x.shape[1])], None)
        for x, width in zip(flat, inputdimensions, strict=True)
    )
    return jnp.concatenate(list(fitted), 1)


@add_ml("OneHotEncoder")
def _load_one_hot_encoder(x: Array, *, cats_int64s: Ints, zeros: int = 1) -> Array:
    categories = to_jax(np.array(cats_int64s, np.int64))
    return (x.astype(categories.dtype)[..., None] == categories).astype(jnp.float32)


@add_ml("LabelEncoder")
def _load_label_encoder(
    x: Array,
    *,
    keys_floats: Value = None,
    keys_int64s: Value = None,
    keys_tensor: Value = None,
    values_floats: Value = None,
    values_int64s: Value = None,
    values_tensor: Value = None,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_tensor: Value = None,
) -> Array:
    def given(floats: Value, integers: Value, tensor: Value) -> Array:
        typed = np.float32(floats) if floats else np.array(integers) if integers else tensor
        return to_jax(typed)

    keys = given(keys_floats, keys_int64s, keys_tensor)
    values = given(values_floats, values_int64s, values_tensor)
    default = default_float if is_float(values.dtype) else default_int64
    default = default if default_tensor is None else default_tensor.item()
    matches = (x[..., None] == keys) | (jnp.isnan(x)[..., None] & jnp.isnan(keys))
    return jnp.where(matches.any(-1), values[jnp.argmax(matches, -1)], default)


def _linear(x: Array, coefficients: Array, intercepts: Value) -> Array:
    x = rows(x).astype(jnp.float32)
    scores = x @ coefficients.reshape(-1, x.shape[1]).T
    return scores if intercepts is None else scores + intercepts


@add_ml("LinearRegressor")
def _load_linear_regressor(
    x: Array,
    coefficients: Array,
    intercepts: Value = None,
    *,
    post_transform: str = "NONE",
    targets: int = 1,
) -> Array:
    return transformed(_linear(x, coefficients, intercepts), post_transform)


@add_ml("LinearClassifier")
def _load_linear_classifier(
    x: Array,
    coefficients: Array,
    intercepts: Value = None,
    *,
    classlabels_ints: Ints,
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> list[Array]:
    scores = _linear(x, coefficients, intercepts)
    if scores.shape[1] == 1:
        raise Refusal("has one score for two classes, whose other score runtimes disagree on")
    return [labels_of(jnp.argmax(scores, 1), classlabels_ints), transformed(scores, post_transform)]


def _kernel(x: Array, vectors: Floats, kind: str, parameters: Sequence[float]) -> Array:
    """Between each sample and each support vector."""
    x, (gamma, offset, degree) = rows(x).astype(jnp.float32), parameters
    support = _floats(vectors).reshape(-1, x.shape[1])
    if kind == "RBF":
        return jnp.exp(-gamma * jnp.sum(jnp.square(x[:, None] - support), -1))
    if kind == "LINEAR":
        return x @ support.T
    inner = gamma * (x @ support.T) + offset
    return {"SIGMOID": jnp.tanh, "POLY": lambda y: y ** int(degree)}[kind](inner)


@add_ml("SVMRegressor")
def _load_svm_regressor(
    x: Array,
    *,
    coefficients: Floats,
    rho: Sequence[float],
    kernel_params: Sequence[float] = (0, 0, 0),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    support_vectors: Floats = (),
) -> Array:
    features = _kernel(x, support_vectors, kernel_type, kernel_params) if n_supports else rows(x)
    scores = features @ _floats(coefficients)[:, None] + rho[0]
    return jnp.where(scores > 0, 1.0, -1.0) if one_class else transformed(scores, post_transform)


@add_ml("SVMClassifier")
def _load_svm_classifier(
    x: Array,
    *,
    classlabels_ints: Ints,
    coefficients: Floats,
    rho: Floats,
    support_vectors: Floats,
    vectors_per_class: Ints,
    kernel_params: Sequence[float] = (0, 0, 0),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
) -> list[Array]:
    """Each pair of classes holds a vote."""
    count = len(vectors_per_class)
    first, second = np.array(list(itertools.combinations(range(count), 2))).T
    owner, duals = (
        np.repeat(range(count), vectors_per_class),
        np.reshape(coefficients, (count - 1, -1)),
    )
    pairs = duals[second - 1] * (owner == first[:, None]) + duals[first] * (
        owner == second[:, None]
    )
    scores = _kernel(x, support_vectors, kernel_type, kernel_params) @ _floats(pairs.T) + _floats(
        rho
    )
    votes = jax.nn.one_hot(jnp.where(scores > 0, first, second), count).sum(1)
    scores = jnp.concatenate([-scores, scores], 1) if count == 2 else scores
    return [labels_of(jnp.argmax(votes, 1), classlabels_ints), transformed(scores, post_transform)]
