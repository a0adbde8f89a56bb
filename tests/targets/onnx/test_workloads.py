import pytest

from benchmarks.workloads import WORKLOADS
from tests.hard_cases import CASES
from tests.support import assert_exports, other_batch


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload(name, tmp_path):
    fn, args = WORKLOADS[name]()
    assert_exports(fn, args, tmp_path / "static.onnx")
    if name in ("resnet_nnx", "vit_nnx", "gpt_nnx", "lstm_scan"):
        others = [other_batch(args)]
        assert_exports(fn, args, tmp_path / "free.onnx", shapes="b, ...", other_args=others)


@pytest.mark.parametrize("name", CASES)
def test_hard_case(name, tmp_path):
    fn, args, *free = CASES[name]()
    options = {"shapes": free[0]["dynamic"], "other_args": [free[0]["other_args"]]} if free else {}
    assert_exports(fn, args, tmp_path / "model.onnx", **options)
