import pytest

from benchmarks.workloads import WORKLOADS
from tests.hard_cases import CASES
from tests.support import assert_exports, other_batch


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload(name, tmp_path):
    fn, args = WORKLOADS[name]()
    is_free = name in ("resnet_nnx", "gpt_nnx")
    options = {"shapes": "b, ...", "other_args": [other_batch(args)]} if is_free else {}
    assert_exports(fn, args, tmp_path / "model.c", **options)


@pytest.mark.parametrize("name", CASES)
def test_hard_case(name, tmp_path):
    fn, args, *free = CASES[name]()
    options = {"shapes": free[0]["dynamic"], "other_args": [free[0]["other_args"]]} if free else {}
    assert_exports(fn, args, tmp_path / "model.c", **options)
