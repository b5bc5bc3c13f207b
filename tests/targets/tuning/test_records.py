import json
import subprocess
import sys

import pytest

import genericfunc
from targets import settings
from targets.tuning import records

FIELDS = {
    "operator": "op",
    "structure": "s",
    "hardware": "h",
    "shapes": [[100, 8]],
    "implementation": "definition",
    "knobs": {"tile": [4, 8]},
    "seconds": 0.5,
    "measured": ["definition"],
}


def line(**changes):
    return json.dumps({"version": 1, **FIELDS, **changes}).encode()


@pytest.fixture(autouse=True)
def file(monkeypatch, tmp_path):
    monkeypatch.setenv("GENERICFUNC_TUNING_DIR", str(tmp_path))
    monkeypatch.setattr(records, "_shipped", {})
    return tmp_path / "records.jsonl"


@pytest.mark.filterwarnings("error")
def test_a_bom_crlf_blank_lines_and_no_last_newline_are_read(file):
    file.write_bytes(b"\xef\xbb\xbf" + line() + b"\r\n\r\n  \r\n" + line(seconds=1, note="mine"))
    assert [each.origin for each in records.of("op")] == [f"{file}, line 1", f"{file}, line 4"]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (line()[:40], "not JSON"),
        (b"\xff\x00", "not JSON"),
        (b"[1]", "no format version"),
        (line(version=2), "version 2"),
        (line(shapes=[[-1]]), "'shapes' is not valid"),
        (line(knobs={"a": {}}), "'knobs' is not valid"),
        (line(seconds=float("nan")), "'seconds' is not valid"),
        (b'{"version": 1}', "'operator' is missing"),
    ],
    ids=range(8),
)
def test_a_line_that_cannot_be_used_is_skipped_with_its_place(file, bad, cause):
    file.write_bytes(b"\n".join([line(), bad, line()]))
    with pytest.warns(records.TuningWarning, match=f"records.jsonl, line 2 is skipped: .*{cause}"):
        assert len(records.of("op")) == 2


def test_a_line_that_was_cut_short_does_not_spoil_the_next(file):
    file.write_bytes(line()[:40])
    with pytest.warns(records.TuningWarning):
        records.keep(records.Record(**FIELDS))
    assert file.read_bytes().splitlines()[1] == line()


def test_concurrent_writers_lose_nothing():
    script = f"from targets.tuning.records import *\nfor _ in range(200): keep(Record(**{FIELDS}))"
    writers = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(3)]
    assert [each.wait() for each in writers] == [0, 0, 0]
    assert len(records.of("op")) == 600


def test_a_folder_that_cannot_be_written_costs_a_warning(file, monkeypatch):
    file.touch()
    monkeypatch.setenv("GENERICFUNC_TUNING_DIR", str(file / "below"))
    with pytest.warns(records.TuningWarning, match="this process only"):
        records.keep(records.Record(**FIELDS))
    assert len(records.of("op")) == 1


def test_the_nearest_shapes_win_and_then_the_latest():
    old, far, new = (records.Record(**FIELDS | {"shapes": [[n, 8]]}) for n in (100, 180, 100))
    assert records.nearest([old, far, new], [[110, 8]]) is new
    assert records.nearest([old, far, new], [[170, 8]]) is far
    for shapes in ([[361, 8]], [[100, 0]], [[100]]):
        assert records.nearest([old, far, new], shapes) is None


def test_shipped_records_that_are_missing_are_an_error(tmp_path):
    with pytest.raises(genericfunc.InvalidValueError, match=r"absent\.jsonl cannot be read"):
        records.add_records(tmp_path / "absent.jsonl")


def test_records_are_not_kept_in_the_kernel_cache(monkeypatch):
    monkeypatch.delenv("GENERICFUNC_TUNING_DIR")
    monkeypatch.delenv("GENERICFUNC_CACHE_DIR")
    assert settings.cache_dir() not in settings.tuning_dir().parents


@pytest.mark.parametrize("text", ["yes", "-1", "nan", "inf"])
def test_a_bad_budget_is_an_error_that_names_the_variable(monkeypatch, text):
    monkeypatch.setenv("GENERICFUNC_AUTOTUNE", text)
    with pytest.raises(settings.SettingError, match="GENERICFUNC_AUTOTUNE"):
        settings.tuning_seconds()
