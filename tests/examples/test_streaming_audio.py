import re

from examples import streaming_audio


def test_chunks_give_the_result_of_the_whole_clip(tmp_path, capsys):
    streaming_audio.main(["--out", str(tmp_path)])
    printed = capsys.readouterr().out
    before, after = map(float, re.findall(r"(\S+) dB", printed))
    errors = [float(error) for error in re.findall(r"whole clip in JAX: (\S+)", printed)]
    assert after > before + 6
    assert len(errors) == 2
    assert max(errors) < 1e-5
