import operator
import os
import time

import numpy as np
import pytest

from benchmarks import tables
from conformance import harnesses, support_table
from conformance.cases import Case, difference
from conformance.programs import random_case
from conformance.verdicts import Verdict, judge, judge_apart
from tests.ops.definitions.support import on_both_targets


@on_both_targets
@pytest.mark.parametrize(("dtypes", "count"), [("core", 16), ("other", 6)])
def test_a_seeded_sample_of_harnesses(target, dtypes, count):
    names = harnesses.select(dtypes, sample=count, seed=len(target))
    assert len({harnesses.group_of(name) for name in names}) == count
    verdicts = {name: judge(target, harnesses.harness_case(name)) for name in names}
    assert {name: v for name, v in verdicts.items() if v.outcome != "passed"} == {}


@on_both_targets
@pytest.mark.parametrize("seed", range(5))
def test_random_programs(target, seed):
    assert judge(target, random_case(seed)) == Verdict("passed")


@pytest.mark.parametrize(
    ("actual", "expected"),
    [([1, 2], [1, 3]), ([1.001], [1.0]), ([np.inf], [np.nan]), ([1], [1.0]), ([[1]], [1])],
)
def test_differences_are_noticed(actual, expected):
    case = Case(print, ())
    assert difference(case, [np.array(actual)], [np.array(expected)])
    assert difference(case, [np.array(expected)], [np.array(expected)]) is None


def test_a_crash_and_a_hang_are_failures():
    assert "exit status 3" in judge_apart(operator.call, os._exit, 3, seconds=60).detail
    assert judge_apart(operator.call, time.sleep, 60, seconds=1) == Verdict(
        "failed", "no result after 1 seconds"
    )


def test_publishing_replaces_only_its_own_rows(tmp_path, monkeypatch):
    page = tmp_path / "support.md"
    page.write_text("<!-- conformance -->\n<!-- /conformance -->\n")
    monkeypatch.setattr(tables, "DOCS", tmp_path)
    for target, outcome in (("onnx", "wrong"), ("tflite", "refused"), ("onnx", "passed")):
        support_table.publish(
            [support_table.summarise(target, "core", [("fft", Verdict(outcome))])]
        )
    onnx, tflite = page.read_text().splitlines()[3:-1]
    assert onnx.endswith("| 1 (100.0%) | 0 | 0 | 0 | 1 of 1 |  |")
    assert tflite.endswith("| 0 (0.0%) | 1 | 0 | 0 | 0 of 1 | fft (0 of 1) |")
