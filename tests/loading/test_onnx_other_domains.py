"""Early opsets, random operators, sequences and scikit-learn's operators."""

import jax
import numpy as np
import onnxruntime
import pytest

import outjax
from outjax.errors import UsageError
from tests.loading.onnx_models import Stored, assert_loads, write, write_node
from tests.support import assert_same, normal

IMAGE, ROWS = normal(1, 3, 4, 6), normal(9, 3)


@pytest.mark.parametrize(
    ("version", "operator", "operands", "attributes"),
    [
        (9, "Slice", [IMAGE], {"starts": [1], "ends": [-1], "axes": [3]}),
        (9, "Pad", [IMAGE], {"pads": [0, 0, 1, 0, 0, 0, 0, 2], "value": 3.0}),
        (9, "TopK", [ROWS], {"k": 2, "outputs": 2}),
        (9, "Upsample", [IMAGE, Stored(np.float32([1, 1, 2, 1.5]))], {"mode": "linear"}),
        (10, "Resize", [IMAGE, Stored(np.float32([1, 1, 0.75, 0.6]))], {}),
        (7, "BatchNormalization", [IMAGE, *np.abs(normal(4, 3, 4, 6))], {"spatial": 0}),
        (8, "ImageScaler", [IMAGE], {"scale": 2.0, "bias": [1.0, 2.0, 3.0]}),
        (8, "Crop", [IMAGE], {"border": [1, 0, 2, 1]}),
    ],
)
def test_early_opsets(tmp_path, version, operator, operands, attributes):
    assert_loads(*write_node(tmp_path, operator, *operands, version=version, **attributes))


def test_broadcasting_from_a_stated_axis(tmp_path):
    """ONNX Runtime no longer runs opset 6."""
    text = """
    g (float[1, 3, 4, 6] x, float[3] b) => (float[1, 3, 4, 6] y) {
        sum = Add <broadcast = 1, axis = 1> (x, b)
        kept = Dropout <is_test = 1, ratio = 0.5> (sum)
        y = PRelu(kept, b)
    }"""
    b = normal(3, 1, 1)
    expected = np.where(IMAGE + b > 0, IMAGE + b, (IMAGE + b) * b)
    assert_same(outjax.load(write(tmp_path, text, 6))(IMAGE, b.ravel()), expected)


def test_random_operators_draw_from_a_key(tmp_path):
    text = """
    g (float[4000] x) => (float[?] a, float[?] b, float[?] c, float[?] d, int32[1, ?] e) {
        a = RandomNormalLike <mean = 3.0, scale = 2.0> (x)
        b = RandomNormalLike <mean = 3.0, scale = 2.0> (x)
        c = RandomUniform <low = 1.0, high = 2.0, shape = [4000]> ()
        d = Dropout(x, ratio, training)
        e = Multinomial <sample_size = 4000> (logits)
    }"""
    stored = {"ratio": np.float32(0.25), "training": True, "logits": np.log(np.float32([[1, 4]]))}
    loaded, x = outjax.load(write(tmp_path, text, **stored)), np.ones(4000, np.float32)
    a, b, c, d, e = first = loaded(x, key=jax.random.key(0))
    measured = [a.mean(), a.std(), np.corrcoef(a, b)[0, 1], c.min(), c.max(), d.mean(), e.mean()]
    np.testing.assert_allclose(measured, [3, 2, 0, 1, 2, 1, 0.8], atol=0.07)
    assert_same(np.unique(d), np.float32([0, 4 / 3]))
    assert_same(loaded(x, jax.random.PRNGKey(0)), first)
    assert not np.allclose(loaded(x, jax.random.key(1))[0], a)
    with pytest.raises(UsageError, match="No value was given for key"):
        loaded(x)


def test_each_trip_of_a_loop_draws_afresh(tmp_path):
    text = """
    g () => (float[3, 1] y) {
        y = Loop (three, yes) <body = step (int64 i, bool go) => (bool more, float[1] drawn) {
            more = Identity(go)
            drawn = RandomUniform <shape = [1]> ()
        }>
    }"""
    drawn = outjax.load(write(tmp_path, text, three=3, yes=True))(jax.random.key(0))
    assert len(np.unique(drawn)) == 3


def test_sequences_inside_a_graph(tmp_path):
    text = """
    g (float[9, 3] x) => (float[?, ?] y, float[?, ?] last) {
        parts = SplitToSequence(x, four)
        last = SequenceAt(parts, back)
        count = SequenceLength(parts)
        none = SequenceEmpty()
        doubled = Loop (count, yes, none) <body = step (int64 i, bool go, seq(float[?, ?]) old)
                => (bool more, seq(float[?, ?]) new) {
            more = Identity(go)
            part = SequenceAt(parts, i)
            twice = Add(part, part)
            new = SequenceInsert(old, twice)
        }>
        y = ConcatFromSequence <axis = 0> (doubled)
    }"""
    assert_loads(write(tmp_path, text, four=4, back=-1, yes=True), ROWS)


def forest(prefix, ids, weights):
    """Two trees, of which one is a leaf alone."""
    return {
        "nodes_treeids": [0, 0, 0, 0, 0, 1],
        "nodes_nodeids": [0, 1, 2, 3, 4, 0],
        "nodes_featureids": [0, 0, 2, 0, 0, 0],
        "nodes_values": [0.1, 0.0, -0.3, 0.0, 0.0, 0.0],
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "BRANCH_GT", "LEAF", "LEAF", "LEAF"],
        "nodes_truenodeids": [1, 0, 3, 0, 0, 0],
        "nodes_falsenodeids": [2, 0, 4, 0, 0, 0],
        "nodes_missing_value_tracks_true": [1, 0, 0, 0, 0, 0],
        f"{prefix}_treeids": [0, 0, 0, 1],
        f"{prefix}_nodeids": [1, 3, 4, 0],
        f"{prefix}_ids": ids,
        f"{prefix}_weights": weights,
    }


GAPS, WHOLE = np.where(ROWS > 1, np.nan, ROWS), np.int64(ROWS * 2)
SVM = {"support_vectors": normal(12, seed=1).tolist(), "kernel_params": [0.5, 1.0, 2.0]}
TWO = {"outputs": 2, "classlabels_int64s": [3, 7]}


@pytest.mark.parametrize(
    ("operator", "operands", "attributes"),
    [
        ("Normalizer", [ROWS], {"norm": "L1"}),
        ("Binarizer", [ROWS], {"threshold": 0.2}),
        (
            "Imputer",
            [GAPS],
            {"imputed_value_floats": [1.0, 2.0, 3.0], "replaced_value_float": np.nan},
        ),
        ("ArrayFeatureExtractor", [ROWS, Stored([2, 0])], {}),
        ("FeatureVectorizer", [ROWS, ROWS], {"inputdimensions": [2, 4]}),
        ("OneHotEncoder", [WHOLE], {"cats_int64s": [1, 0, -2]}),
        (
            "LabelEncoder",
            [WHOLE],
            {"keys_int64s": [1, 0], "values_floats": [0.5, 4.0], "default_float": 9.0},
        ),
        (
            "LinearRegressor",
            [ROWS],
            {"coefficients": normal(6).tolist(), "intercepts": [1.0, 2.0], "targets": 2},
        ),
        (
            "SVMRegressor",
            [ROWS],
            {
                **SVM,
                "coefficients": [1.0, -2.0, 0.5, 0.1],
                "rho": [0.3],
                "n_supports": 4,
                "kernel_type": "POLY",
            },
        ),
        (
            "SVMClassifier",
            [ROWS],
            {
                **SVM,
                "coefficients": normal(8).tolist(),
                "rho": [0.3, -0.2, 0.1],
                "vectors_per_class": [1, 2, 1],
                "classlabels_ints": [4, 5, 6],
                "kernel_type": "RBF",
                "outputs": 2,
            },
        ),
        (
            "SVMClassifier",
            [ROWS],
            {
                **SVM,
                "coefficients": normal(4).tolist(),
                "rho": [0.1],
                "vectors_per_class": [2, 2],
                "classlabels_ints": [4, 5],
                "outputs": 2,
            },
        ),
        (
            "TreeEnsembleRegressor",
            [GAPS],
            {
                **forest("target", [0] * 4, [1.0, 2.0, 3.0, 0.5]),
                "n_targets": 1,
                "base_values": [10.0],
            },
        ),
        (
            "TreeEnsembleClassifier",
            [GAPS],
            {**forest("class", [0] * 4, [0.1, 0.5, 0.8, 0.1]), **TWO},
        ),
        (
            "TreeEnsembleClassifier",
            [GAPS],
            {
                **forest("class", [0] * 4, [-1.0, 0.5, 0.8, 0.1]),
                **TWO,
                "post_transform": "LOGISTIC",
                "base_values": [0.2],
            },
        ),
        (
            "TreeEnsembleClassifier",
            [GAPS],
            {
                **forest("class", [0, 1, 2, 1], [1.0, 0.5, 0.8, 0.1]),
                **TWO,
                "classlabels_int64s": [3, 7, 9],
                "post_transform": "SOFTMAX",
            },
        ),
    ],
)
def test_scikit_learns_operators(tmp_path, operator, operands, attributes):
    assert_loads(*write_node(tmp_path, f"ai.onnx.ml.{operator}", *operands, **attributes))


def test_a_classifier_gives_its_scores_as_an_array_and_can_be_trained(tmp_path):
    text = """
    g (float[n, 3] x) => (int64[n] label, seq(map(int64, float)) chances) {
        scaled = ai.onnx.ml.Scaler <offset = [1.0, 0.0, 2.0], scale = [0.5, 2.0, 1.0]> (x)
        label, scores = ai.onnx.ml.LinearClassifier <coefficients = [1.0, 2.0, -1.0, 0.3, 0.1, 0.2],
            intercepts = [0.1, 0.2], classlabels_ints = [5, 8], post_transform = "SOFTMAX"> (scaled)
        chances = ai.onnx.ml.ZipMap <classlabels_int64s = [5, 8]> (scores)
    }"""
    path = write(tmp_path, text)
    loaded = outjax.load(path)
    labels, maps = onnxruntime.InferenceSession(path).run(None, {"x": ROWS})
    assert_same(loaded(ROWS), (np.int32(labels), np.float32([[row[5], row[8]] for row in maps])))
    assert list(loaded.weights) == ["LinearClassifier.coefficients", "LinearClassifier.intercepts"]


def test_a_tree_with_a_cycle_is_refused(tmp_path):
    nodes = forest("target", [0] * 4, [1.0] * 4) | {"nodes_truenodeids": [1, 0, 0, 0, 0, 0]}
    path, x = write_node(tmp_path, "ai.onnx.ml.TreeEnsembleRegressor", ROWS, **nodes)
    with pytest.raises(outjax.OutjaxError, match="form a cycle"):
        outjax.load(path)(x)
