"""What the user asks of a file's precision, checked before any time goes into the export."""

import math
import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from outjax.errors import UsageError

PRECISIONS = "float32", "float16"
QUANTIZATIONS = "float16", "int8", "int4"
IO_DTYPES = "float32", "float16", "int8", "uint8"


@dataclass(frozen=True)
class Options:
    precision: str | None = None
    quantize: str | None = None
    is_calibrated: bool = False
    keep_float: tuple[str, ...] = ()
    io_dtype: str | None = None
    max_error: float | None = None

    @property
    def changes_anything(self) -> bool:
        return bool(self.precision or self.quantize or self.io_dtype)

    @property
    def has_integer_ends(self) -> bool:
        return self.io_dtype in ("int8", "uint8")

    @property
    def stored(self) -> str | None:
        """What weights are rounded to."""
        return self.quantize or ("float16" if self.precision == "float16" else None)


def _choice(option: str, value: Any, choices: Sequence[str]) -> str | None:
    if value is None:
        return None
    is_dtype = isinstance(value, np.dtype) or (isinstance(value, type) and hasattr(value, "dtype"))
    name = np.dtype(value).name if is_dtype else value
    if not isinstance(name, str) or (name := name.strip().lower()) not in choices:
        listed = ", ".join(f'"{choice}"' for choice in choices[:-1])
        raise UsageError(f'{option} must be {listed} or "{choices[-1]}", not {value!r}.')
    return name


def _patterns(value: Any) -> tuple[str, ...]:
    if value is None:
        return ()
    patterns = (
        tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    )
    if not all(isinstance(pattern, str) and pattern.strip() for pattern in patterns):
        raise UsageError(f'keep_float takes names or patterns, such as ["*head*"], not {value!r}.')
    return tuple(pattern.strip() for pattern in patterns)


def _limit(value: Any) -> float | None:
    if value is None:
        return None
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not 0 <= float(value) < math.inf
    ):
        raise UsageError(f"max_error must be a share from 0 up, such as 0.05, not {value!r}.")
    return float(value)


def read_options(
    precision: Any, quantize: Any, calibration: Any, keep_float: Any, io_dtype: Any, max_error: Any
) -> Options:
    options = Options(
        _choice("precision", precision, PRECISIONS),
        _choice("quantize", quantize, QUANTIZATIONS),
        calibration is not None,
        _patterns(keep_float),
        _choice("io_dtype", io_dtype, IO_DTYPES),
        _limit(max_error),
    )
    if options.is_calibrated and options.quantize != "int8":
        raise UsageError('calibration= sets the ranges of integers, so it needs quantize="int8".')
    if options.is_calibrated and options.precision == "float16":
        raise UsageError(
            'A calibrated file computes in integers and float32. Leave out precision="float16".'
        )
    if options.has_integer_ends and not options.is_calibrated:
        raise UsageError(
            f'io_dtype="{options.io_dtype}" needs the ranges of the inputs and outputs.'
            ' Pass quantize="int8" and calibration=.'
        )
    if options.keep_float and not options.stored:
        raise UsageError("keep_float exempts layers from quantisation, so it needs quantize=.")
    return options
