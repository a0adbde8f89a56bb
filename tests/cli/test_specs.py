import ml_dtypes
import numpy as np
import pytest

from outjax.cli.specs import parse_inputs
from outjax.errors import UsageError


def read(*words):
    return [(entry.name, entry.dtype, entry.shape) for entry in parse_inputs(words)]


@pytest.mark.parametrize(
    "text",
    [
        "f32[b,28,28,1]",
        "float32[b, 28, 28, 1]",
        "F32[b,28,28,1]",
        "  Float32 [ b , 28 , 28 , 1 ] ",
        "fp32(b, 28, 28, 1)",
        "jnp.float32[b,28,28,1,]",
        "float[b 28 28 1]",
        "[b,28,28,1]",
        "f32[bx28x28x1]",
        "f32[b × 28 × 28 × 1]",
        "'f32[b,28,28,1]'",
        "“f32[b,\u00a028，28,1]”\r\n",
    ],
)
def test_spellings_of_one_spec(text):
    assert read(text) == read(*text.split()) == [(None, "float32", ("b", 28, 28, 1))]


@pytest.mark.parametrize(
    ("text", "dtype", "shape"),
    [
        ("float32[B, 28]", "float32", ("B", 28)),
        ("i32[]", "int32", ()),
        ("U8", "uint8", ()),
        ("bf16[2*h, floordiv(w, 2)]", "bfloat16", ("2*h", "floordiv(w, 2)")),
        ("bool[None, ?, -1]", "bool", ("batch", "size0_1", "size0_2")),
        ("key[4]", "key", (4,)),
        ("f32[max2]", "float32", ("max2",)),
        ("f32[0]", "float32", (0,)),
    ],
)
def test_dtypes_and_sizes(text, dtype, shape):
    assert read(text) == [(None, dtype, shape)]


@pytest.mark.parametrize(
    "words",
    [
        ["x=f32[b,3]", "n=i32[]"],
        ["x: float32[b, 3], n: int32[]"],
        ["x", "=", "f32[b,", "3];", "n:", "i32"],
    ],
)
def test_several_named_inputs(words):
    assert read(*words) == [("x", "float32", ("b", 3)), ("n", "int32", ())]


def test_scalars_carry_their_values():
    examples = [entry.example for entry in parse_inputs(["0.5", "-3", "True", "t=1e-3"])]
    assert [x.dtype.name for x in examples] == ["float32", "int32", "bool", "float32"]
    assert examples == [0.5, -3, True, np.float32(1e-3)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("f33[2]", "'f33' is not a dtype"),
        ("f32[2", "neither a spec"),
        ("f32[2,,3]", "the size '' is not"),
        ("f32[2.5]", "the size '2.5' is not"),
        ("f32[-2]", "the size '-2' is not"),
        ("f32[1,000]", "an axis, or part of a number"),
        ("f32[b, ...]", "only an example"),
        ("3000000000", "does not fit int32"),
        ("missing.npy", "Cannot read missing.npy"),
        ("x=f32 x=i32", "given twice"),
    ],
)
def test_unreadable_specs(text, cause):
    with pytest.raises(UsageError, match=cause):
        read(text)


def test_examples_however_numpy_saved_them(tmp_path):
    values = np.arange(6).reshape(2, 3)
    path = tmp_path / "my batch (1).NPY"
    for saved in (np.asfortranarray(values, ">f4"), values.astype(ml_dtypes.bfloat16)):
        with path.open("wb") as file:
            np.save(file, saved)
        [entry] = parse_inputs([f"x={path}[b, ...]"])
        assert (entry.name, entry.dtype, entry.shape) == ("x", saved.dtype.name, ("b", 3))
        assert entry.example.dtype.isnative
        assert entry.example.tolist() == values.tolist()


def test_an_archive_holds_several_inputs(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", np.ones(2, np.int8), mask=np.ones((), bool))
    assert sorted(read(str(tmp_path / "a.npz")), key=str) == [
        ("mask", "bool", ()),
        (None, "int8", (2,)),
    ]


def test_a_spec_that_contradicts_its_example(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((2, 3)))
    with pytest.raises(UsageError, match=r"x.npy\[b, 4\]' contradicts .* \(2, 3\)"):
        read(f"{tmp_path}/x.npy[b, 4]")


def test_files_that_hold_no_numbers(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.save(tmp_path / "text.npy", np.array(["a"]))
    (tmp_path / "csv.npy").write_text("1,2,3")
    (tmp_path / "empty.npz").touch()
    (tmp_path / "cut.npz").write_bytes(b"PK\x03\x04 and no more")
    for path in tmp_path.iterdir():
        with pytest.raises(UsageError, match=path.name):
            read(str(path))
