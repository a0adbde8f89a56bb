"""Files are right on inputs that their check never saw."""

import jax
import pytest

from conformance.cases import Case
from conformance.verdicts import TARGETS, exported, judge_hostile
from tests.edge_cases import CASES
from tests.support import assert_same


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", CASES)
def test_edge_case(name, target):
    fn, example, options = CASES[name]()
    other = options["other_args"]
    with exported(target, Case(fn, example), options["dynamic"]) as run:
        for arguments in (example, other):
            assert_same(run(*arguments), jax.jit(fn)(*arguments))


@pytest.mark.parametrize("seed", range(12))
def test_hostile_program(seed):
    verdict = judge_hostile(TARGETS[seed % len(TARGETS)], seed)
    assert verdict.outcome == "passed", verdict.detail
