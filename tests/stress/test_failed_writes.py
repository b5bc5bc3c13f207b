"""A full disk, a home that cannot be written and a killed writer lose nothing that was stored."""

import contextlib
import errno
import os
import resource
from pathlib import Path

import numpy as np
import pytest

import topi
from genericfunc import Error
from targets import cache
from targets.tuning import records
from tests.stress import workload

LONG = bool(os.environ.get("STRESS"))
PATH = os.pathsep.join(map(str, (Path(__file__).parents[2], Path(__file__).parent)))
RECORD = records.Record(
    operator="f",
    structure="s",
    hardware="h",
    shapes=[[1]],
    implementation="i",
    knobs={},
    seconds=1,
    measured=[],
)


@contextlib.contextmanager
def room_for(nbytes):
    """In each file. A write that crosses it is cut short and the next one fails, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def limits(most):
    return [0, *np.geomspace(1, most, 25 if LONG else 3).astype(int).tolist()]


@pytest.fixture(scope="module")
def modules():
    """Two whose exports differ in the first file and in the largest."""
    x = np.ones(30_000, "float32")
    functions = [lambda y: y + np.cumsum(x), lambda z: z + -np.cumsum(x)]
    for each in functions:
        each.__name__ = "added"  # Two versions of one module.
    return [topi.compile(topi.capture(each, x)) for each in functions]


@pytest.mark.parametrize("write", ["save", "export_c"])
def test_a_full_disk_leaves_the_earlier_module_whole(modules, tmp_path, write):
    path = tmp_path / "module.topi" if write == "save" else tmp_path
    getattr(modules[1], write)(path)
    before = workload.contents(tmp_path)
    for limit in limits(100_000):
        with pytest.raises(topi.ModuleFileError, match="cannot be written"), room_for(limit):
            getattr(modules[0], write)(path)
        assert workload.contents(tmp_path) == before
    getattr(modules[0], write)(path)
    assert workload.contents(tmp_path) != before


def test_a_disk_that_admits_late_to_being_full_leaves_the_earlier_export_whole(
    modules, tmp_path, monkeypatch
):
    modules[1].export_c(tmp_path)
    before, room = workload.contents(tmp_path), iter(range(3))

    def fsync(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(topi.ModuleFileError, match="No space"):
        modules[0].export_c(tmp_path)
    assert workload.contents(tmp_path) == before


@pytest.mark.filterwarnings("error")
def test_a_record_that_does_not_fit_is_said_to_be_unsaved_and_spoils_no_other(tmp_path, monkeypatch):
    monkeypatch.setenv("GENERICFUNC_TUNING_DIR", str(tmp_path))
    file = Path(records.keep(RECORD).origin)
    for limit in limits(file.stat().st_size - 1):
        with (
            pytest.warns(records.TuningWarning, match="this process only"),
            room_for(file.stat().st_size + limit),
        ):
            assert records.keep(RECORD).origin == "this process"
    records.keep(RECORD)
    assert len(list(records._read(file))) == 2


def test_a_full_cache_warns_and_keeps_what_it_had(tmp_path, monkeypatch):
    monkeypatch.setenv("GENERICFUNC_CACHE_DIR", str(tmp_path))
    cache.remember("0" * 64, b"earlier")
    before = workload.contents(tmp_path / "kernels")
    with pytest.warns(cache.CacheWarning), room_for(100):
        cache.remember("0" * 64, bytes(1000))
    assert workload.contents(tmp_path / "kernels") == before


@pytest.mark.parametrize("job", [workload.eager, workload.jit, workload.tune][: 3 if LONG else 1])
def test_a_compile_with_no_room_is_our_error_and_works_once_there_is_room(job, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    for limit in limits(4000):
        with pytest.raises(AssertionError if job is workload.tune else Error), room_for(limit):
            job(-9)
        assert not list(tmp_path.iterdir())
    job(-9)


@pytest.mark.parametrize("home", ["", "/dev/null/home"][: 2 if LONG else 1])
def test_a_home_that_cannot_be_written_costs_a_warning_each_for_kernels_and_records(python, home):
    script = """
        import os, pwd, warnings, workload
        if not os.environ["HOME"]:  # A container's user, whom the system does not know.
            del os.environ["HOME"]
            pwd.getpwuid = {}.__getitem__
        with warnings.catch_warnings(record=True) as caught:
            workload.tune(2)
        print(*[each.category.__name__ for each in caught])
    """
    unset = dict.fromkeys(
        ("GENERICFUNC_CACHE_DIR", "GENERICFUNC_TUNING_DIR", "XDG_CACHE_HOME", "XDG_DATA_HOME"), ""
    )
    assert python(script, PYTHONPATH=PATH, HOME=home, **unset) == ["CacheWarning TuningWarning"]


def test_a_killed_writer_loses_nothing_that_was_stored(modules, python, tmp_path):
    for number in range(2):
        modules[number].save(tmp_path / f"{number}.topi")
    script = """
        import os, random, signal, sys, time, warnings, numpy as np, topi, workload
        from targets import cache
        from targets.tuning import records

        os.chdir(sys.path[0])
        modules, key = [topi.load(f"{number}.topi") for number in range(2)], "0" * 64
        record = records.Record(operator="f", structure="s", hardware="h", shapes=[[1]], implementation="i",
                                knobs={}, seconds=1, measured=[])
        file = records.keep(record).origin
        writers = [
            lambda turn: modules[turn % 2].save("latest.topi"),
            lambda turn: cache.remember(key, bytes([turn % 2]) * 500_000),
            lambda turn: records.keep(record),
            lambda turn: modules[turn % 2].export_c("exported"),
        ]
        [write(0) for write in writers]

        def for_ever(write):
            os.write(begun, b".")
            while True:
                write(0), write(1)

        wait, begun = os.pipe()
        for seed in range(int(os.environ["ROUNDS"])):
            with open(file, "rb") as stream:
                before = stream.read()
            child = workload.start(lambda: for_ever(writers[seed % 4]))
            os.read(wait, 1)
            time.sleep(random.Random(seed).uniform(0, 0.03))
            os.kill(child, signal.SIGKILL)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
            assert abs(topi.load("latest.topi")(np.zeros(30_000, "float32"))[-1]) == 30_000
            assert cache.recalled(key) in (bytes(500_000), b"\\1" * 500_000)
            with open(file, "rb") as stream:
                assert stream.read().startswith(before)
            writers[seed % 4](0)
        print("done")
    """
    folders = {
        "GENERICFUNC_CACHE_DIR": str(tmp_path / "cache"),
        "GENERICFUNC_TUNING_DIR": str(tmp_path / "tuning"),
    }
    assert python(script, PYTHONPATH=PATH, ROUNDS="200" if LONG else "4", **folders) == ["done"]
