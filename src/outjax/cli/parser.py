"""The commands' arguments and help."""

import argparse
import importlib.metadata
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from outjax.errors import UsageError
from outjax.targets.registry import FORMATS

_OVERVIEW = """\
examples:
  outjax export model.py:predict 'f32[b,28,28,1]' -o model.onnx
  outjax inspect model.onnx
  outjax convert model.onnx model.tflite

exit codes:
  0 done, 1 failed, 2 wrong arguments, 3 the file's results differ from JAX's

`outjax COMMAND --help` describes a command."""

_INPUTS = """\
inputs (quote those with brackets):
  f32[b,28,28,1]   a dtype and a shape; a name in the shape is a free size
  i32[]  key       a scalar; a PRNG key
  0.5  3  true     a scalar, with its example value
  x.npy  xs.npz    examples from NumPy; an .npz may hold several inputs
  x.npy[b,...]     an example, with free sizes
  mask=bool[b,t]   any of these, by name"""

_EXPORT_EXAMPLES = """\
examples:
  outjax export model.py:predict 'f32[b,28,28,1]' -o model.onnx
  outjax export my.package:model batch.npz -o model.tflite --quantize int8
  outjax export control.py:step 'f32[4]' 'f32[1]' -o step.c --machine cortex-m
  outjax export sampler.py:sample key 0.5 -o site --format web"""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(formatter_class=formatter, allow_abbrev=False, **options)
        # An input such as -1e-3 is not an option.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\n  See `{self.prog} --help`.")


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="outjax",
        description="Take JAX programs to ONNX, TFLite, SavedModel and web pages.",
        epilog=_OVERVIEW,
    )
    version = f"outjax {importlib.metadata.version('outjax')}"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (summary, epilog, add_arguments) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, epilog=epilog)
        command.set_defaults(command=name)
        add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.add_argument("--traceback", action="store_true", help="show an error's traceback")
    if words[:1] == ["help"]:
        words = [*words[1:], "--help"]
    # Only a command's own parser can take inputs on both sides of an option.
    if name := next((word for word in words[:2] if word in _COMMANDS), ""):
        words = list(words)
        words.remove(name)
        return commands.choices[name].parse_intermixed_args(words)
    return parser.parse_args(words or ["--help"])


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _number(kind: type, least: float, most: float = math.inf) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        value = kind(text)
        if not (least <= value <= most and math.isfinite(value)):
            limits = f"at least {least}" if most == math.inf else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"{text} should be {limits}")
        return value

    read.__name__ = kind.__name__
    return read


def _sizes(text: str) -> list[tuple[str, int]]:
    pairs = [[part.strip() for part in pair.split("=")] for pair in text.split(",")]
    if not all(len(pair) == 2 and pair[1].isdecimal() and int(pair[1]) > 0 for pair in pairs):
        raise argparse.ArgumentTypeError(f"{text!r} should be NAME=NUMBER from 1 up, such as b=8")
    return [(name, int(value)) for name, value in pairs]


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _add_inputs(command: argparse.ArgumentParser, help: str) -> None:
    command.add_argument("inputs", nargs="*", default=[], metavar="INPUT", help=help)
    command.add_argument(
        "--size",
        action="extend",
        type=_sizes,
        default=[],
        metavar="NAME=N",
        help="the value of a free size in made-up examples",
    )


def _add_writing(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("the written file").add_argument
    add("--format", type=str.lower, choices=list(FORMATS), help="needed for a folder")
    add("--input-names", type=_names, metavar="A,B", help="names for the file's inputs")
    add("--output-names", type=_names, metavar="A,B", help="names for the file's outputs")
    add("--constraint", action="append", metavar="RULE", help="on free sizes, such as 't <= 512'")
    add("--drop-unused", action="store_true", help="leave out inputs that nothing reads")
    add(
        "--state",
        type=str.lower,
        choices=("ports", "internal"),
        help="where the variables that the model changes are kept",
    )
    add("--with-gradient", action="store_true", help="store the gradient too")
    add("--x64", action="store_true", help="turn on JAX's 64-bit types")
    add("--machine", metavar="NAME", help="what C is tuned for: x86-64, aarch64 or cortex-m")
    add("--profile", type=str.lower, help="keep to what a consumer takes: portable, gpu or micro")
    add("--assume-valid", action="store_true", help="promise indices in range and no NaN")
    add("--opset", type=int, help="the ONNX opset")
    add("--runtime", metavar="SOURCE", help="a page's WebGPU runtime: npm, cdn, none or a folder")
    add = command.add_argument_group("precision").add_argument
    add("--precision", metavar="DTYPE", help="compute in float32 or float16")
    add("--quantize", metavar="DTYPE", help="store weights in float16, int8 or int4")
    add("--calibration", metavar="FILE", help="samples (.npy or .npz) for a full-integer file")
    add("--keep-float", action="extend", type=_names, metavar="A,B", help="layers to leave alone")
    add("--io-dtype", metavar="DTYPE", help="for float ports: float32, float16, int8 or uint8")
    add("--max-error", type=_number(float, 0), metavar="SHARE", help="refuse a file that is worse")
    add = command.add_argument_group("the check against JAX").add_argument
    add("--no-check", action="store_true", help="do not run the written file")
    add("--rtol", type=_number(float, 0), help="relative tolerance")
    add("--atol", type=_number(float, 0), help="absolute tolerance")


def _add_model(command: argparse.ArgumentParser, metavar: str = "FILE") -> None:
    command.add_argument("model", type=_path, metavar=metavar, help="a model file or folder")


def _add_choice(command: argparse.ArgumentParser) -> None:
    command.add_argument("--function", metavar="NAME", help="one function of a file with several")


def _export(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "function", metavar="FUNCTION", help="package.module:function or file.py:function"
    )
    _add_inputs(command, "one for each argument of the function")
    command.add_argument(
        "-o", "--output", type=_path, metavar="OUT", help="a .onnx, .tflite or .c file, or a folder"
    )
    _add_writing(command)


def _convert(command: argparse.ArgumentParser) -> None:
    _add_model(command, "IN")
    command.add_argument("output", type=_path, metavar="OUT", help="the file or folder to write")
    _add_inputs(command, "examples or shapes, in place of the file's own")
    _add_choice(command)
    _add_writing(command)


def _bench(command: argparse.ArgumentParser) -> None:
    _add_model(command)
    _add_inputs(command, "examples or shapes, in place of made-up ones")
    _add_choice(command)
    add = command.add_argument
    add("--threads", type=_number(int, 1, 1024), default=1, help="for the runtime (default: 1)")
    add("--seconds", type=_number(float, 0), default=1.0, help="how long to time (default: 1)")


def _serve(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("folder", nargs="?", type=_path, default=Path(), metavar="FOLDER", help="default: .")
    add("--port", type=_number(int, 0, 65535), help="default: 8000, or a free one if that is taken")
    add("--open", action="store_true", help="open the page in a browser")


_COMMANDS: dict[str, tuple[str, str | None, Callable[[argparse.ArgumentParser], None]]] = {
    "export": (
        "Write a JAX function to a file, and check it against JAX.",
        f"{_INPUTS}\n\n{_EXPORT_EXAMPLES}",
        _export,
    ),
    "inspect": ("Show a model's signature, operators and sizes.", None, _add_model),
    "bench": ("Time a model in its own runtime.", _INPUTS, _bench),
    "convert": ("Write a model in another format.", _INPUTS, _convert),
    "serve": ("Serve a web export to this machine.", None, _serve),
}
