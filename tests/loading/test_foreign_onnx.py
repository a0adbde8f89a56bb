"""ONNX files that outjax did not write."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import outjax
from benchmarks import onnx_node_tests
from outjax.errors import UnsupportedOpError, UsageError
from outjax.loading.load import describe
from tests.loading.onnx_models import assert_loads, parse, run_onnx, write
from tests.support import assert_exports, assert_same, normal

LARGEST = np.iinfo(np.int64).max
DENSE = """
    dense (float[batch, 4] x, float[4, 3] w, float[3] b) => (float[batch, 3] y) {
        product = MatMul(x, w)
        y = Add(product, b)
    }"""
TWO_WAYS = """
    both (float[2] a, float[2] b) => (float[2] sum, float[2] difference) {
        sum = Add(a, b)
        difference = Sub(a, b)
    }"""


def test_inputs_go_by_position_or_name(tmp_path):
    a, b = normal(2), normal(2, seed=1)
    loaded = assert_loads(write(tmp_path, TWO_WAYS), a, b)
    assert type(loaded(a, b)) is tuple
    assert_same(loaded(b=b, a=a), (a + b, a - b))
    assert_same(loaded([1, 2], b=b)[0], np.float32([1, 2]) + b)


@pytest.mark.parametrize(
    ("args", "named", "message"),
    [
        ([normal(2)], {}, "No value was given for b"),
        ([normal(2)] * 3, {}, "Expected 2 arguments"),
        ([normal(2)] * 2, {"a": normal(2)}, "given twice"),
        ([normal(2)], {"c": normal(2)}, "no input named 'c'"),
        ([normal(2), normal(3)], {}, r"b: float32\[2\] cannot take the shape \(3,\)"),
        ([normal(2), "text"], {}, "cannot take a value of type"),
    ],
)
def test_wrong_arguments_are_explained(tmp_path, args, named, message):
    with pytest.raises(UsageError, match=message):
        outjax.load(write(tmp_path, TWO_WAYS))(*args, **named)


def test_initialisers_listed_as_inputs_are_weights(tmp_path):
    w, b, x = normal(4, 3), normal(3), normal(5, 4)
    path = write(tmp_path, DENSE, 11, w=w, b=b)
    loaded = assert_loads(path, x)
    assert_same(loaded.weights, {"w": w, "b": b})
    assert_same(loaded(x, weights={"b": 2 * b}), x @ w + 2 * b)
    with pytest.raises(UsageError, match="'w' has the shape"):
        loaded(x, weights={"w": b})
    description = describe(path)
    assert description.operators == {"MatMul": 1, "Add": 1}
    assert description.weights == {"w": 48, "b": 12}
    assert str(*description.signatures["serving_default"].inputs) == "x: float32[batch, 4]"


def test_shape_arithmetic_and_sentinels_keep_free_sizes(tmp_path):
    text = """
    g (float[b, t, 6] x) => (float[?, ?, ?, ?] heads, float[?, ?, ?] back, float[?, ?] places) {
        shape = Shape(x)
        batch = Gather(shape, zero)
        time = Gather(shape, one)
        lead = Slice(shape, first, last_one)
        split = Concat <axis = 0> (lead, head_sizes)
        heads = Reshape(x, split)
        tail = Slice(x, second, endless, second)
        back = Slice(tail, last_one, beginless, second, last_one)
        steps = Range(zero, time, one)
        rows = Unsqueeze(batch, first)
        wanted = Concat <axis = 0> (rows, last_one)
        is_kept = Equal(wanted, last_one)
        target = Where(is_kept, second, wanted)
        spread = Expand(steps, target)
        places = Cast <to = 1> (spread)
    }"""
    scalars = {"zero": 0, "one": 1, "first": [0], "second": [1], "last_one": [-1]}
    path = write(
        tmp_path, text, **scalars, head_sizes=[2, -1], endless=[LARGEST], beginless=[-LARGEST]
    )
    loaded = assert_loads(path, normal(2, 5, 6))
    others = [(normal(3, 4, 6),), (normal(1, 2, 6),)]
    assert_exports(
        loaded, (normal(2, 5, 6),), tmp_path / "again.onnx", shapes="b, t + 1, 6", other_args=others
    )


def test_a_sentinel_beside_a_traced_bound(tmp_path):
    text = """
    g (float[4, 3] x, int64[1] i) => (float[1, 2] y) {
        following = Add(i, one)
        starts = Concat <axis = 0> (i, one)
        ends = Concat <axis = 0> (following, endless)
        y = Slice(x, starts, ends)
    }"""
    assert_loads(write(tmp_path, text, one=[1], endless=[LARGEST]), normal(4, 3), np.array([2]))


def test_a_constant_that_does_not_fit_is_an_error(tmp_path):
    path = write(tmp_path, "g (int64[2] x) => (int64[2] y) { y = Add(x, big) }", big=2**40)
    x = np.array([1, 2])
    with pytest.raises(UnsupportedOpError, match=f"{2**40}.*does not fit.*\n.*x64"):
        outjax.load(path)(x)
    with jax.enable_x64(True):
        assert_same(outjax.load(path)(x), x + 2**40)


def test_an_input_that_does_not_fit_is_an_error(tmp_path):
    path = write(tmp_path, "g (int64[1] x) => (int64[1] y) { y = Neg(x) }")
    with pytest.raises(UnsupportedOpError, match="does not fit"):
        outjax.load(path)(np.array([2**40]))


def test_a_bound_that_never_binds_may_be_huge(tmp_path):
    text = "g (int64[3] x) => (int64[3] y) { y = Clip(x, low, high) }"
    assert_loads(write(tmp_path, text, low=0, high=LARGEST), np.array([-1, 0, 7]))


def test_widened_unsigned_integers_keep_their_bits(tmp_path):
    text = """
    g (uint32[3] x) => (uint32[3] y) {
        wide = Cast <to = 7> (x)
        product = Mul(wide, factor)
        high = Div(product, word)
        y = Cast <to = 12> (high)
    }"""
    path = write(tmp_path, text, factor=2**30 + 1, word=2**32)
    assert_loads(path, np.uint32([5, 2**31 + 9, 2**32 - 1]))


def test_local_functions_take_attributes(tmp_path):
    text = """
    g (float[4] x) => (float[4] y) {
        once = local.Leak <slope = 0.5> (x)
        y = local.Leak (once)
    }
    <domain: "local", opset_import: ["" : 17]>
    Leak <slope: float = 0.25> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }"""
    x = np.float32([-8, -1, 0, 3])
    assert_same(outjax.load(write(tmp_path, text))(x), np.float32([-1, -0.125, 0, 3]))


def test_branches_read_the_outer_graph(tmp_path):
    text = """
    g (float[3] x, bool flag) => (float[3] y) {
        same = Identity(x)
        y = If (flag) <
            then_branch = a () => (float[3] p) { p = Mul(same, w) },
            else_branch = b () => (float[3] q) { q = Neg(x) }>
    }"""
    path, x = write(tmp_path, text, w=normal(3)), normal(3, seed=1)
    for flag in (True, False):
        loaded = assert_loads(path, x, np.array(flag))
    assert_same(
        jax.grad(lambda weights: loaded(x, True, weights=weights).sum())(loaded.weights), [x]
    )


@pytest.mark.parametrize(
    ("trips", "again"),
    [
        ("four", "Identity(go)"),
        ('""', "Less(i, three)"),
        ("endless", "Less(i, three)"),
    ],
)
def test_counted_loops_can_be_differentiated(tmp_path, trips, again):
    text = f"""
    g (float[4, 2] x) => (float[1, 2] last, float[?, 1, 2] all) {{
        last, all = Loop ({trips}, yes, start) <body = step (int64 i, bool go, float[1, 2] h)
                => (bool more, float[1, 2] next, float[1, 2] seen) {{
            more = {again}
            begin = Unsqueeze(i, first)
            end = Add(begin, second)
            row = Slice(x, begin, end, first)
            next = Mul(h, row)
            seen = Identity(next)
        }}>
    }}"""
    counts = {"three": 3, "four": 4, "endless": LARGEST, "first": [0], "second": [1]}
    x = normal(4, 2)
    loaded = assert_loads(write(tmp_path, text, **counts, yes=True, start=np.ones((1, 2), "f")), x)
    assert "scan" in str(jax.make_jaxpr(loaded)(x))
    expected = jax.grad(lambda x: jnp.cumprod(x, 0).sum())(x)
    assert_same(jax.grad(lambda x: loaded(x)[1].sum())(x), expected)


@pytest.mark.parametrize("trips", ['""', "few"])
def test_a_loop_may_stop_on_its_data(tmp_path, trips):
    text = f"""
    g (float x) => (float y) {{
        y = Loop ({trips}, yes, x) <body = step (int64 i, bool go, float h)
                => (bool more, float n) {{
            n = Add(h, h)
            more = Less(n, limit)
        }}>
    }}"""
    path = write(tmp_path, text, yes=True, few=5, limit=np.float32(10))
    for start in (3, 0.01):
        assert_loads(path, np.float32(start))


def test_shapes_that_depend_on_values_need_concrete_inputs(tmp_path):
    path = write(tmp_path, "g (float[4] x) => (int64[1, ?] y) { y = NonZero(x) }")
    loaded, x = outjax.load(path), np.float32([0, 1, 0, 2])
    assert_same(loaded(x), run_onnx(path, x))
    with pytest.raises(UnsupportedOpError, match="NonZero needs the values"):
        jax.jit(loaded)(x)


def test_a_scatter_of_selected_rows_has_fixed_shapes(tmp_path):
    text = """
    g (float[3] x, int64[4, 1] at, float[4] updates) => (float[3] y) {
        inside = Less(at, three)
        mask = Squeeze(inside)
        found = NonZero(mask)
        column = Transpose(found)
        rows = Squeeze(column, second)
        kept_at = Gather(at, rows)
        kept = Gather(updates, rows)
        y = ScatterND <reduction = "add"> (x, kept_at, kept)
    }"""
    path = write(tmp_path, text, three=3, second=[1])
    assert_loads(path, normal(3), np.array([[2], [7], [-1], [0]]), normal(4))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("transformation", ["half_pixel", "asymmetric", "align_corners"])
def test_the_scales_of_a_resize_are_not_weights(tmp_path, mode, transformation):
    text = f"""
    g (float[1, 2, h, w] x) => (float[1, 2, ?, ?] y) {{
        y = Resize <mode = "{mode}", coordinate_transformation_mode = "{transformation}">
            (x, "", scales)
    }}"""
    x = normal(1, 2, 3, 4)
    path = write(tmp_path, text, scales=np.float32([1, 1, 2, 1.5]))
    assert not assert_loads(path, x).weights
    free = jax.ShapeDtypeStruct(jax.export.symbolic_shape("1, 2, h, 2*w"), np.float32)
    exported = jax.export.export(jax.jit(outjax.load(path)))(free)
    assert_same(exported.call(x), run_onnx(path, x))


def test_an_operator_that_the_standard_defines_keeps_free_sizes(tmp_path):
    text = """
    g (float[b, 4, t, 8] q, float[b, 2, t, 8] k) => (float[b, 4, t, 8] y) {
        y = Attention <is_causal = 1> (q, k, k)
    }"""
    args, other = ((normal(b, 4, t, 8), normal(b, 2, t, 8, seed=1)) for b, t in ((2, 3), (1, 5)))
    loaded = assert_loads(write(tmp_path, text, 23), *args)
    shapes = ("b, 4, t, 8", "b, 2, t, 8")
    assert_exports(loaded, args, tmp_path / "again.onnx", shapes=shapes, other_args=[other])


def test_older_opsets_keep_their_meanings(tmp_path):
    text = """
    g (float[2, 3, 4] x) => (float[?, ?, ?, ?] y, float[?, ?, ?] z) {
        merged = Softmax(x)
        left, z = Split <axis = 2, split = [1, 3]> (merged)
        total = ReduceSum <axes = [1]> (left)
        y = Unsqueeze <axes = [-1]> (total)
    }"""
    assert_loads(write(tmp_path, text, 11), normal(2, 3, 4))


def test_quantised_weights(tmp_path):
    text = """
    g (float[2, 32] x) => (float[2, 3] y, float[2, 3] z, float[2, 3] packed) {
        w = DequantizeLinear(stored, scales)
        y = MatMul(x, w)
        q, step, zero = DynamicQuantizeLinear(x)
        whole = MatMulInteger(q, stored, zero)
        real = Cast <to = 1> (whole)
        z = Mul(real, step)
        packed = com.microsoft.MatMulNBits <K = 32, N = 3, bits = 4, block_size = 16>
            (x, nibbles, six)
    }"""
    rng = np.random.default_rng(0)
    tensors = {
        "stored": rng.integers(-60, 60, (32, 3), np.int8),
        "scales": np.float32([0.1, 0.2, 0.3]),
        "nibbles": rng.integers(0, 256, (3, 2, 8), np.uint8),
        "six": normal(6),
    }
    assert_loads(write(tmp_path, text, **tensors), normal(2, 32))


@pytest.mark.parametrize(("kind", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_recurrent_layers_with_ragged_sequences(tmp_path, kind, gates):
    text = f"""
    g (float[4, 2, 3] x, int32[2] lengths) => (float[4, 2, 2, 5] all, float[2, 2, 5] last) {{
        all, last = {kind} <hidden_size = 5, direction = "bidirectional"> (x, w, r, b, lengths)
    }}"""
    size = 5 * gates
    path = write(tmp_path, text, w=normal(2, size, 3), r=normal(2, size, 5), b=normal(2, 2 * size))
    assert_loads(path, normal(4, 2, 3), np.int32([4, 2]))


def test_external_data_in_a_hub_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    w, b, x = normal(4, 3), normal(3), normal(2, 4)
    path = snapshot / "model.onnx"
    external = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(parse(DENSE, w=w, b=b), path, **external)
    assert_same(outjax.load(path)(x), x @ w + b)
    for number, file in enumerate(list(snapshot.iterdir())):
        file.rename(blobs / str(number))
        file.symlink_to(f"../../blobs/{number}")
    assert_same(outjax.load(path)(x), x @ w + b)


def test_a_sample_of_the_standard_node_tests(tmp_path):
    """The first test of each operator; the benchmark runs them all."""
    cases = {}
    for case in onnx_node_tests.node_tests():
        if len(case.model.graph.node) == 1 and not onnx_node_tests.is_left_out(case.model):
            cases.setdefault(case.model.graph.node[0].op_type, case)
    outcomes = {case.name: onnx_node_tests.outcome(case, tmp_path) for case in cases.values()}
    assert [name for name, outcome in outcomes.items() if outcome == "wrong"] == []
    assert list(outcomes.values()).count("pass") >= 0.9 * len(outcomes)
