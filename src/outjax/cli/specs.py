"""Inputs as people type them: `f32[b, 28, 28, 1]`, `key`, `0.5`, `x.npy`, `mask=bool[b]`."""

import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np

from outjax.errors import UsageError

KEY = "key"

_KINDS = {"f": "float", "fp": "float", "bf": "bfloat", "i": "int", "s": "int", "u": "uint"}
_KINDS |= {"ui": "uint", "c": "complex"}
_ALIASES = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "complex": "complex64",
    "int": "int32",
    "long": "int64",
    "uint": "uint32",
    **dict.fromkeys(("bool", "bool_", "boolean", "pred", "i1"), "bool"),
    **dict.fromkeys(("key", "key<fry>", "prngkey", "rng"), KEY),
}
_DTYPES = {
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
}
_UNNAMED = {"?", "*", "-1", "none", "null"}
# What word processors and chat windows make of plain characters.
_TYPOGRAPHY = str.maketrans("×−–，［］（）", "x--,[]()", "'\"‘’“”\ufeff")

_NAMED = re.compile(r"(?P<name>[^\W\d]\w*)\s*(=|:(?![\\/]))\s*(?P<rest>.+)", re.DOTALL)
_FILE = re.compile(r"(?P<path>.+\.np[yz])\s*(\[(?P<shape>.*)\])?", re.IGNORECASE)
_TYPE = re.compile(r"(?P<dtype>[\w.<>]*)\s*(\[(?P<square>.*)\]|\((?P<round>.*)\))?", re.DOTALL)


@dataclass(frozen=True)
class Input:
    """One array: an example, a type, or an example with free sizes."""

    text: str  # as it was typed
    name: str | None
    dtype: str  # NumPy's name, or KEY
    shape: tuple[int | str, ...]
    example: np.ndarray | None = None
    archive: Path | None = None  # the .npz that it came from, among others
    states_shape: bool = True  # as all do but an example without brackets


def shape_spec(entry: Input) -> str | None:
    """The input's entry in `shapes=`."""
    is_fixed = all(isinstance(size, int) for size in entry.shape)
    return None if is_fixed else ", ".join(map(str, entry.shape))


def file_of(entry: Input, default: str) -> str:
    """The .npy file that an input's example is in."""
    named = _NAMED.fullmatch(entry.text)
    file = _FILE.fullmatch(named["rest"] if named else entry.text)
    return file["path"] if file and entry.example is not None and not entry.archive else default


def parse_inputs(words: Sequence[str]) -> list[Input]:
    inputs: list[Input] = []
    for text in _regroup(words):
        inputs += _parse(text, len(inputs))
    names = [entry.name for entry in inputs if entry.name]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"The input {repeated[0]!r} is given twice.")
    return inputs


def _split(text: str, separators: str) -> list[str]:
    """At those separators that are outside brackets."""
    parts, depth = [""], 0
    for character in text:
        depth += (character in "[(") - (character in "])")
        if depth == 0 and re.fullmatch(separators, character):
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts]


def _regroup(words: Sequence[str]) -> Iterator[str]:
    """One text for each input, however the shell split or joined them. Paths stay whole."""
    run: list[str] = []
    for word in (*words, None):
        if word is not None and not _is_one_file(word.strip()):
            run.append(word)
            continue
        text = " ".join(run).translate(_TYPOGRAPHY).replace("…", "...")
        text = re.sub(r"\s*([=:])\s*", r"\1", text)
        text = re.sub(r"(?<=[\w>])\s+(?=[\[(])", "", text)
        yield from filter(None, _split(text, r"[\s,;]"))
        run = []
        if word is not None:
            yield word.strip()


def _is_one_file(word: str) -> bool:
    return bool(_FILE.fullmatch(word)) and (
        len(_split(word, "[,;]")) == 1 or Path(word).expanduser().is_file()
    )


def _parse(text: str, position: int) -> list[Input]:
    named = None if Path(text[:255]).is_file() else _NAMED.fullmatch(text)
    name, rest = (named["name"], named["rest"]) if named else (None, text)
    if file := _FILE.fullmatch(rest):
        return _from_file(text, name, Path(file["path"]).expanduser(), file["shape"], position)
    if (scalar := _scalar(rest)) is not None:
        return [Input(text, name, scalar.dtype.name, (), scalar)]
    spec = _TYPE.fullmatch(rest)
    if not spec:
        raise _unreadable(text, "it is neither a spec, a number, nor an .npy or .npz file")
    shape = _shape(text, spec["square"] or spec["round"] or "", position)
    if "..." in shape or "_" in shape:
        raise _unreadable(text, "only an example can fill in ... or _, as in x.npy[b, ...]")
    return [Input(text, name, _dtype(text, spec["dtype"] or "float32"), shape)]


def _unreadable(text: str, why: str) -> UsageError:
    return UsageError(
        f"Cannot read the input {text[:200]!r}: {why}.\n"
        "  Inputs look like 'f32[b,28,28,1]', 'i32[]', key, 0.5 or x.npy."
    )


def _scalar(text: str) -> np.ndarray | None:
    if text.lower() in ("true", "false"):
        return np.array(text.lower() == "true")
    for read, dtype in ((int, np.int32), (float, np.float32)):
        try:
            with np.errstate(over="raise"):
                return np.array(read(text), dtype)
        except (OverflowError, FloatingPointError):
            raise _unreadable(text, f"it does not fit {dtype.__name__}") from None
        except ValueError:
            continue
    return None


def _dtype(text: str, word: str) -> str:
    name = re.sub(r"^(np|jnp|numpy|tf|torch)\.", "", word.lower())
    kind = name.rstrip("0123456789")
    full = _KINDS.get(kind, kind) + name.removeprefix(kind)
    if name in _ALIASES or full in _DTYPES:
        return _ALIASES.get(name, full)
    raise _unreadable(text, f"{word[:40]!r} is not a dtype such as f32, bf16, i32, u8 or bool")


def _shape(text: str, inside: str, position: int) -> tuple[int | str, ...]:
    inside = inside.strip().removesuffix(",")
    if re.fullmatch(r"[\w?]+?(\s*x\s*\d+)+", inside, re.IGNORECASE):
        inside = re.sub(r"\s*[xX]\s*(?=\d)", ",", inside) if _is_product(inside) else inside
    elif re.fullmatch(r"[\w?]+(\s+[\w?]+)+", inside):
        inside = ",".join(inside.split())
    shape: list[int | str] = []
    for axis, size in enumerate(_split(inside, ",") if inside else ()):
        if size.lower() in _UNNAMED:
            shape.append(unnamed_size(position, axis))
        elif re.fullmatch(r"0\d+", size):
            raise _unreadable(
                text, f"is {size!r} an axis, or part of a number? Commas separate axes, not digits"
            )
        elif size.isdecimal():
            shape.append(int(size))
        elif size in ("...", "_") or re.fullmatch(r"(?=.*[A-Za-z])[\w\s+\-*^(),]+", size):
            shape.append(size)
        else:
            raise _unreadable(text, f"the size {size!r} is not a whole number or a name")
    return tuple(shape)


def _is_product(inside: str) -> bool:
    """Whether this is 28x28 or bx28x28, as opposed to one name such as max2."""
    return bool(re.match(r"(\d+|\?|[A-Za-z])\s*[xX]", inside)) or inside.lower().count("x") > 1


def unnamed_size(position: int, axis: int) -> str:
    """Unnamed leading axes are taken to be one batch; any other is a size of its own."""
    return f"size{position}_{axis}" if axis else "batch"


def _from_file(
    text: str, name: str | None, path: Path, shape: str | None, position: int
) -> list[Input]:
    arrays = read_arrays(path)
    if name and len(arrays) > 1:
        raise UsageError(f"{path} holds {len(arrays)} arrays, so it cannot be the input {name!r}.")
    return [
        Input(
            text,
            name or (None if re.fullmatch(r"arr_\d+", key) else key),
            array.dtype.name,
            array.shape if shape is None else _fit(text, _shape(text, shape, position + i), array),
            array,
            path if path.suffix.lower() == ".npz" and not name else None,
            shape is not None,
        )
        for i, (key, array) in enumerate(arrays.items())
    ]


def _fit(text: str, shape: tuple[int | str, ...], array: np.ndarray) -> tuple[int | str, ...]:
    if "..." in shape:
        at = shape.index("...")
        shape = (*shape[:at], *["_"] * (array.ndim - len(shape) + 1), *shape[at + 1 :])
    sizes = list(zip(shape, array.shape))
    if len(shape) != array.ndim or any(isinstance(a, int) and a != b for a, b in sizes):
        raise UsageError(f"The spec {text!r} contradicts its example, of shape {array.shape}.")
    return tuple(found if size == "_" else size for size, found in sizes)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """The arrays of an .npy or .npz file. As in NumPy, an unnamed one is `arr_0`."""
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        why = "it is not a NumPy file of numbers" if "pickle" in str(error) else str(error)[:200]
        raise UsageError(f"Cannot read {path}: {why}.") from None
    if not arrays:
        raise UsageError(f"{path} holds no arrays.")
    return {key: _numeric(array, key, path) for key, array in arrays.items()}


def _numeric(array: np.ndarray | bytes, key: str, path: Path) -> np.ndarray:
    if isinstance(array, np.ndarray):
        # NumPy saves bfloat16 as two raw bytes.
        if array.dtype == np.dtype("V2"):
            return array.view(ml_dtypes.bfloat16)
        if array.dtype.kind in "biufc":
            return np.asarray(array, array.dtype.newbyteorder("="), order="C")
    raise UsageError(f"{key} in {path} is not an array of numbers.")
