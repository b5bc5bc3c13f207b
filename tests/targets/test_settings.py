from pathlib import Path

import pytest

import genericfunc
from targets import settings


def test_the_cache_folder_follows_the_variable_and_is_absolute(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GENERICFUNC_CACHE_DIR", "here")
    assert settings.cache_dir() == tmp_path / "here"
    monkeypatch.setenv("GENERICFUNC_CACHE_DIR", "~/there")
    assert settings.cache_dir() == Path.home() / "there"


def test_blank_variables_count_as_unset(monkeypatch):
    for name in ("GENERICFUNC_CACHE_DIR", "GENERICFUNC_NUM_THREADS", "CC"):
        monkeypatch.setenv(name, "")
    assert settings.cache_dir().name == "genericfunc"
    assert settings.num_threads() is None
    assert settings.c_compiler() == ()


@pytest.mark.parametrize("text", ["0", "-2", "many", "1.5", "100000"])
def test_a_bad_thread_count_is_an_error_that_names_the_variable(monkeypatch, text):
    monkeypatch.setenv("GENERICFUNC_NUM_THREADS", text)
    with pytest.raises(genericfunc.Error, match=f"GENERICFUNC_NUM_THREADS is '{text}'") as caught:
        settings.num_threads()
    assert isinstance(caught.value, ValueError)


def test_cc_may_hold_arguments_and_quotes(monkeypatch):
    monkeypatch.setenv("CC", "'/my tools/gcc' -g")
    assert settings.c_compiler() == ("/my tools/gcc", "-g")
    monkeypatch.setenv("CC", "'gcc")
    with pytest.raises(settings.SettingError, match="CC is"):
        settings.c_compiler()
