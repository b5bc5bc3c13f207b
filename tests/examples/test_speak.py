"""What the example does around the voice, which is too large to download here."""

import runpy
import shutil
import wave
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx.parser
import pytest

import topi
from tests.conftest import require


@pytest.fixture(scope="module")
def speak():
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / "speak.py")))


def test_sentences_keep_their_punctuation_and_text_is_never_an_option(speak, tmp_path):
    require(None if shutil.which("espeak-ng") else "espeak-ng is not installed.", in_ci=True)
    first, second = speak.sentences_of('Hello, world.\nIs it "3.5?" ', "en")
    assert first.count(",") == 1 and first.endswith(".") and not first.isascii()
    assert second.endswith("?") and "." not in second
    assert list(speak.sentences_of(" \n", "en")) == []
    assert list(speak.sentences_of(f"-w{tmp_path}/written", "en")) and not list(tmp_path.iterdir())


def test_a_gap_follows_each_symbol_that_the_voice_knows(speak):
    assert speak.ids_of("a☃b", {"_": [0], "^": [1], "$": [2], "a": [7], "b": [8]}) == [1, 0, 7, 0, 8, 0, 2]


def test_a_second_run_loads_the_module_and_a_damaged_one_is_compiled_again(
    speak, tmp_path, monkeypatch, capsys
):
    text = '<ir_version: 10, opset_import: ["": 21]> g (float[n] x) => (float[n] y) { y = Neg(x) }'
    onnx.save(onnx.parser.parse_model(text), model := tmp_path / "voice.onnx")

    def run():
        module = speak.module_of(model, "cpu", tmp_path / "cache")
        assert module(np.float32([1, -2])).tolist() == [-1, 2]
        return capsys.readouterr().err

    assert "Compiling" in run()
    with monkeypatch.context() as patch:
        patch.setattr(topi, "compile", None)
        assert run() == ""
    (saved,) = (tmp_path / "cache").iterdir()
    saved.write_bytes(saved.read_bytes()[:100])
    assert "of no use" in run() and run() == ""


def test_samples_fill_sixteen_bits(speak, tmp_path):
    speak.write_wav(tmp_path / "out.wav", np.float32([0, 0.125, -0.5]), 22050)
    with wave.open(str(tmp_path / "out.wav")) as file:
        assert file.getframerate() == 22050
        assert np.frombuffer(file.readframes(9), "int16").tolist() == [0, 8192, -32767]


def test_a_missing_program_is_named_with_its_cure(speak, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit, match="apt install espeak-ng"):
        speak.speak("Hello.", "cpu", tmp_path / "out.wav", tmp_path)
