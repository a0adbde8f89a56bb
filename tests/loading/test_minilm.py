import huggingface_hub
import pytest

from examples import minilm


def test_the_example_matches_both_runtimes_and_learns(tmp_path, capsys):
    try:
        huggingface_hub.hf_hub_download(minilm.REPOSITORY, "onnx/model.onnx")
    except OSError:
        pytest.skip("the Hugging Face Hub cannot be reached")
    minilm.main(["--out", str(tmp_path / "minilm.tflite")])
    lines = capsys.readouterr().out.splitlines()
    errors = [float(line.split()[-1]) for line in lines if "largest difference" in line]
    assert len(errors) == 2
    assert max(errors) <= 1e-4
    *_, before, _, after = next(line for line in lines if "the loss" in line).split()
    assert float(after) < float(before)
