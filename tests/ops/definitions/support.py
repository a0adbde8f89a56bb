"""Helpers for the tests of shared definitions."""

import numpy as np
import pytest

from conformance.cases import Case
from conformance.verdicts import judge

on_both_targets = pytest.mark.parametrize("target", ["onnx", "tflite"])

AWKWARD = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 2.5, -2.5, 1, 0.5, -8], np.float32)


def assert_conforms(target, function, *arguments):
    verdict = judge(target, Case(function, arguments))
    assert verdict.outcome == "passed", verdict.detail
