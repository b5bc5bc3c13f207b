import multiprocessing
import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from targets import cache
from targets.backend import Compiler

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
forks = multiprocessing.get_context("fork")


class Reverser(Compiler):
    def __init__(self, identity="reverser"):
        self.identity = identity
        self.sources = []

    def generate(self, program):
        raise NotImplementedError

    def compile(self, source):
        self.sources.append(source)
        return source.encode()[::-1]


class Gated(Reverser):
    """Stays inside `compile` until it is let go."""

    def __init__(self):
        super().__init__()
        self.inside, self.go = threading.Event(), threading.Event()

    def compile(self, source):
        self.inside.set()
        self.go.wait(30)
        return super().compile(source)


@pytest.fixture(autouse=True)
def kernels(monkeypatch, tmp_path):
    monkeypatch.setenv("GENERICFUNC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "kernels"


@pytest.fixture
def no_memory(monkeypatch):
    monkeypatch.setattr(cache, "MEMORY_BYTES", 0)


def in_children(count, function):
    """What `function` gives in each of `count` processes that run at once."""
    results = forks.Queue()
    children = [forks.Process(target=lambda: results.put(function()), daemon=True) for _ in range(count)]
    for child in children:
        child.start()
    found = [results.get(timeout=30) for _ in children]
    for child in children:
        child.join()
    return found


def test_a_second_request_is_a_hit_and_a_snapshot_stays_as_it_was():
    compiler, before = Reverser(), cache.stats()
    assert [cache.compiled(compiler, "abc") for _ in range(3)] == [b"cba"] * 3
    assert cache.stats() == cache.Stats(before.compiles + 1, before.cache_hits + 2)


def test_support_code_is_cached_but_not_counted():
    compiler, before = Reverser(), cache.stats()
    for _ in range(2):
        cache.compiled(compiler, "abc", counted=False)
    assert (compiler.sources, cache.stats()) == (["abc"], before)


def test_the_key_holds_the_source_and_the_identity_apart():
    assert cache.compiled(Reverser("a"), "bc") == b"cb"
    assert cache.compiled(Reverser("ab"), "c") == b"c"
    cache.compiled(Reverser("b"), "bc")
    assert cache.usage().entries == 3


def test_threads_that_want_one_kernel_share_a_compile_and_block_no_other():
    compiler = Gated()
    with ThreadPoolExecutor(4) as threads:
        waiting = [threads.submit(cache.compiled, compiler, "abc") for _ in range(4)]
        compiler.inside.wait(30)
        assert cache.compiled(Reverser(), "other") == b"rehto"
        compiler.go.set()
    assert [future.result() for future in waiting] == [b"cba"] * 4
    assert compiler.sources == ["abc"]


def test_a_child_forked_during_a_compile_does_not_wait_for_it():
    compiler = Gated()
    with ThreadPoolExecutor(1) as threads:
        threads.submit(cache.compiled, compiler, "abc")
        compiler.inside.wait(30)
        found = in_children(1, lambda: cache.compiled(Reverser(), "abc"))
        compiler.go.set()
    assert found == [b"cba"]


def test_four_processes_fill_one_empty_cache_and_a_fifth_compiles_nothing(kernels):
    sources = [f"kernel {number}" * 500 for number in range(40)]

    def fill():
        warnings.simplefilter("error")
        right = all(cache.compiled(Reverser(), source) == source.encode()[::-1] for source in sources)
        return right, cache.stats()

    assert all(right for right, _ in in_children(4, fill))
    assert in_children(1, fill) == [(True, cache.Stats(compiles=0, cache_hits=40))]
    assert len(list(kernels.iterdir())) == 40


def replace_with_pipe(entry):
    entry.unlink()
    os.mkfifo(entry)


@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda entry: os.truncate(entry, entry.stat().st_size // 2), id="cut in half"),
        pytest.param(lambda entry: os.truncate(entry, 0), id="emptied"),
        pytest.param(lambda entry: entry.write_bytes(entry.read_bytes()[:-1] + b"!"), id="one byte changed"),
        pytest.param(lambda entry: entry.chmod(0o666), id="writable by others"),
        pytest.param(replace_with_pipe, id="not a file"),
    ],
)
def test_a_spoiled_entry_is_a_miss_and_is_mended(kernels, no_memory, spoil):
    compiler, source = Reverser(), "abc" * 100
    cache.compiled(compiler, source)
    spoil(*kernels.iterdir())
    assert [cache.compiled(compiler, source) for _ in range(2)] == [b"cba" * 100] * 2
    assert len(compiler.sources) == 2


def test_an_entry_under_another_name_is_a_miss(kernels, no_memory):
    cache.compiled(Reverser(), "abc")
    cache.compiled(Reverser(), "xyz")
    first, second = kernels.iterdir()
    second.write_bytes(first.read_bytes())
    assert [cache.compiled(Reverser(), source) for source in ("abc", "xyz")] == [b"cba", b"zyx"]


def test_the_cache_is_private_whatever_the_umask(kernels):
    umask = os.umask(0)
    try:
        cache.compiled(Reverser(), "abc")
    finally:
        os.umask(umask)
    assert [path.stat().st_mode & 0o077 for path in (kernels.parent, kernels, *kernels.iterdir())] == [0] * 3


@pytest.mark.parametrize("fault", ["writable by others", "owned by another"])
def test_nothing_is_loaded_from_a_folder_that_is_not_private(kernels, no_memory, monkeypatch, fault):
    compiler = Reverser()
    cache.compiled(compiler, "abc")
    if fault == "writable by others":
        kernels.chmod(0o777)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: kernels.stat().st_uid + 1)
    with pytest.warns(cache.CacheWarning, match="another user"):
        cache.compiled(compiler, "abc")
    assert len(compiler.sources) == 2
    with pytest.raises(cache.CacheError, match="another user"):
        cache.clear()


def test_an_unwritable_cache_costs_one_warning_and_memory_still_serves(kernels):
    kernels.parent.write_text("a file where the folder should be")
    compiler = Reverser()
    with pytest.warns(cache.CacheWarning, match="GENERICFUNC_CACHE_DIR") as caught:
        assert [cache.compiled(compiler, source) for source in ("ab", "cd", "ab")] == [b"ba", b"dc", b"ba"]
    assert (len(caught), compiler.sources, cache.usage()) == (1, ["ab", "cd"], cache.Usage(0, 0))


def test_the_disk_is_bounded_and_keeps_what_is_in_use(kernels, no_memory, monkeypatch):
    monkeypatch.setattr(cache, "DISK_BYTES", 1 << 20)
    compiler = Reverser()
    for number in range(150):
        for entry in kernels.glob("*"):  # The file system's clock is too coarse to order these calls.
            os.utime(entry, (0, entry.stat().st_mtime - 1))
        cache.compiled(compiler, "favourite")
        cache.compiled(compiler, f"{number:20000}")
    assert 1 << 19 < cache.usage().bytes <= 1 << 20
    assert compiler.sources.count("favourite") == 1


def test_memory_is_bounded_and_keeps_what_is_in_use(monkeypatch):
    monkeypatch.setattr(cache, "MEMORY_BYTES", 6)
    monkeypatch.setattr(cache, "DISK_BYTES", 0)
    compiler = Reverser()
    for source in ("one", "two", "one", "six", "one", "two"):
        cache.compiled(compiler, source)
    assert compiler.sources == ["one", "two", "six", "two"]


def test_a_write_removes_what_a_dead_writer_left(kernels, no_memory):
    cache.compiled(Reverser(), "abc")
    (entry,) = kernels.iterdir()
    old = entry.rename(entry.with_suffix(f".{'0' * 16}.part"))
    os.utime(old, (0, 0))
    fresh = entry.with_suffix(f".{'1' * 16}.part")
    fresh.touch()
    cache.compiled(Reverser(), "abc")
    assert set(kernels.iterdir()) == {entry, fresh}


def test_clearing_removes_kernels_and_nothing_else(kernels):
    cache.clear()
    compiler = Reverser()
    cache.compiled(compiler, "abc")
    others = [kernels / "notes.kernel", cache.location() / "thesis.tex"]
    for path in others:
        path.write_text("mine")
    assert cache.usage().entries == 1
    cache.clear()
    assert cache.usage() == cache.Usage(0, 0)
    assert all(path.exists() for path in others)
    cache.compiled(compiler, "abc")
    assert len(compiler.sources) == 2
