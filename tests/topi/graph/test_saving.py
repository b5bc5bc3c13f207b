import errno
import hashlib
import json
import os
import pickle
import platform
import struct
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import genericfunc
import targets
import topi
from schedules import te
from targets.cpu import hardware
from targets.runtime.host import HostDevice, address_of
from tests.conftest import GPUS
from topi.errors import ModuleFileError
from topi.graph import SubgraphDelegate
from topi.graph.export import save

RANDOM = np.random.default_rng(0)
W, X = RANDOM.standard_normal((8, 16), "f").T, RANDOM.standard_normal((5, 16), "f")
LONG = RANDOM.standard_normal(30_000, "f")
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it names x86 CPUs")


def layer(x):
    return topi.tanh(topi.matmul(x, W))


def graph():
    return topi.capture(layer, te.placeholder((te.var("n"), 16)))


@pytest.fixture(scope="module")
def module():
    return topi.compile(graph(), "cpu")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.topi"


@pytest.fixture
def no_code(monkeypatch):
    monkeypatch.setattr(HostDevice, "load", lambda *_: pytest.fail("Code was loaded."))


def reloaded(module, file, **options):
    module.save(file)
    return topi.load(file, **options)


def resealed(content):
    digest = hashlib.sha256(content[:32] + bytes(32) + content[64:]).digest()
    return content[:32] + digest + content[64:]


def test_symbolic_sizes_names_and_the_report_survive(module, file):
    loaded = reloaded(module, file)
    for rows in (5, 1, 0):
        np.testing.assert_array_equal(loaded(x=X[:rows]), module(X[:rows]), strict=True)
    assert repr(loaded) == repr(module) and repr(loaded.report({"n": 9})) == repr(module.report({"n": 9}))
    with pytest.raises(ValueError, match=r"float32\[n, 16\]"):
        loaded(X.T)
    loaded.save(again := file.with_name("again.topi"))
    assert again.read_bytes() == file.read_bytes()


def test_bfloat16_layouts_and_several_outputs_survive(file):
    x, scale = X.astype(ml_dtypes.bfloat16).T, W[:, :5].astype(ml_dtypes.bfloat16)
    module = topi.compile(topi.capture(lambda x: {"größe": topi.multiply(x, scale), "same": x}, x), "cpu")
    loaded = reloaded(module, file)
    assert loaded.output_names == ("größe", "same")
    for found, expected in zip(loaded(x), (x * scale, x), strict=True):
        assert found.dtype == expected.dtype and found.tobytes() == expected.tobytes()


def test_a_name_that_is_not_valid_unicode_survives(file):
    module = topi.compile(topi.capture(lambda x: {"y\udcff": topi.negative(x)}, X), "cpu")
    assert reloaded(module, file).output_names == ("y\udcff",)


def test_an_index_fault_keeps_its_message(file):
    module = topi.compile(topi.capture(lambda rows: topi.take(X, rows, axis=0), np.array([0])), "cpu")
    loaded, messages = reloaded(module, file), set()
    np.testing.assert_array_equal(loaded(np.array([4])), X[4:])
    for each in (module, loaded):
        with pytest.raises(IndexError, match="take") as raised:
            each(np.array([5]))
        messages.add(str(raised.value))
    assert len(messages) == 1


def test_a_module_pickles(module):
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(module))(X), module(X))


@pytest.mark.parametrize("kind", GPUS)
def test_a_delegates_partition_survives(file, kind):
    module = topi.compile(graph(), "cpu", delegates=[kind], pin={"matmul": kind}, exclude=["tanh"])
    loaded = reloaded(module, file)
    assert [each.target for each in loaded.report().partitions] == [kind, "cpu"]
    np.testing.assert_allclose(loaded(X), np.tanh(X @ W), atol=1e-5)


class Keeper(SubgraphDelegate):
    def __init__(self):
        super().__init__("reference")
        self.given = []

    def compile(self, graph):
        return b"\0\xff" + " ".join(each.name for each in graph.nodes).encode()

    def load(self, compiled):
        self.given.append(compiled)
        return lambda inputs, outputs: np.tanh(*inputs, out=outputs[0])


def test_a_subgraph_delegate_is_handed_its_bytes(file):
    module = topi.compile(graph(), "cpu", delegates=[Keeper()], pin={"tanh": "reference"}, exclude=["matmul"])
    loaded = reloaded(module, file, delegates=[keeper := Keeper()])
    np.testing.assert_allclose(loaded(X), np.tanh(X @ W), atol=1e-5)
    assert keeper.given == [b"\0\xfftanh"]
    with pytest.raises(genericfunc.UnavailableError, match="delegates="):
        topi.load(file)(X)


def test_a_module_for_reference_says_that_it_cannot_be_saved(file):
    with pytest.raises(targets.UnsupportedError, match=r"'matmul.*'reference'"):
        topi.compile(graph(), "reference").save(file)
    assert not file.exists()


def test_it_loads_and_runs_with_no_compiler(module, file, python, tmp_path):
    module.save(file)
    np.save(tmp_path / "x.npy", X)
    script = f"""
        import numpy as np, targets, topi
        np.save("{tmp_path}/y.npy", topi.load("{file}")(np.load("{tmp_path}/x.npy")))
        print(targets.stats().compiles)
    """
    assert python(script, PATH="", CC="no-such-compiler", GENERICFUNC_CACHE_DIR=str(tmp_path / "c")) == ["0"]
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), module(X))


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="it reads Linux's list of mappings")
def test_weights_are_mapped_on_request_and_outlive_the_file(module, file):
    module.save(file)
    loaded = topi.load(file, mmap=True)
    (line,) = [each for each in Path("/proc/self/maps").read_text().splitlines() if str(file) in each]
    start, end = (int(each, 16) for each in line.split()[0].split("-"))
    places = [address_of(each.data) for each in loaded._body.program.storages if each.data is not None]
    assert places and all(start <= each < end and each % 64 == 0 for each in places)
    topi.compile(topi.capture(topi.negative, X), "cpu").save(file)
    np.testing.assert_array_equal(loaded(X), module(X))


def test_a_loaded_module_owns_its_weights(module, file):
    loaded = reloaded(module, file)
    weights = [each.data for each in loaded._body.program.storages if each.data is not None]
    assert weights and not any(address_of(each) % 64 or each.flags.writeable for each in weights)
    for content in (bytes(file.stat().st_size), b""):
        file.write_bytes(content)
        np.testing.assert_array_equal(loaded(X), module(X))


@pytest.mark.parametrize(("kept", "message"), [(1.0, "checksum"), (0.5, "cut short")])
def test_a_file_that_changes_while_it_is_read_is_refused(file, monkeypatch, kept, message):
    topi.compile(topi.capture(lambda x: x + LONG, LONG), "cpu").save(file)
    content, allocate = file.read_bytes(), HostDevice.allocate

    def interfering(self, nbytes):
        file.write_bytes(content[: int(nbytes * kept) - 1] + b"!")
        return allocate(self, nbytes)

    monkeypatch.setattr(HostDevice, "allocate", interfering)
    with pytest.raises(ModuleFileError, match=message):
        topi.load(file)


@pytest.mark.parametrize("has_threads", [True, False])
def test_a_file_of_version_2_is_checked_in_parts_with_or_without_threads(file, monkeypatch, has_threads):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    past = te.placeholder((te.var("n"),))
    module = topi.compile(topi.capture(lambda x: topi.concat([x, LONG]), past), "cpu")
    monkeypatch.setattr("topi.graph.export.checksum._PART_BYTES", part := 10_000)
    module.save(file)
    content = file.read_bytes()
    digests = [
        zlib.crc32(content[at : at + part]).to_bytes(4, "little")
        for at in range(64 + part, len(content), part)
    ]
    assert content[8] == 2 and len(digests) > 10
    start = content[:32] + bytes(32) + content[64 : 64 + part]
    assert content[32:64] == hashlib.sha256(start + b"".join(digests)).digest()
    if not has_threads:
        monkeypatch.setattr("threading.Thread.start", refuse)
    for mmap in (False, True):
        file.write_bytes(content)
        np.testing.assert_array_equal(topi.load(file, mmap=mmap)(LONG[:2])[2:], LONG)
        for at in (100, 64 + part, len(content) // 2, len(content) - 1):
            file.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
            with pytest.raises(ModuleFileError, match="checksum"):
                topi.load(file, mmap=mmap)


@pytest.mark.parametrize("has_threads", [True, False])
def test_a_file_is_read_in_parts_with_or_without_a_second_thread(file, monkeypatch, has_threads):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    topi.compile(topi.capture(lambda x: x + LONG, LONG), "cpu").save(file)
    with monkeypatch.context() as patch:
        patch.setattr("topi.core.files._PART_BYTES", 10_000)
        if not has_threads:
            patch.setattr("threading.Thread.start", refuse)
        loaded = topi.load(file)
    np.testing.assert_array_equal(loaded(LONG), 2 * LONG)


def test_a_captured_function_keeps_its_own_copy_of_a_mapped_array(tmp_path):
    np.save(tmp_path / "w.npy", X)
    mapped = np.load(tmp_path / "w.npy", mmap_mode="r")
    captured = topi.capture(lambda x: x + mapped, X)
    np.save(tmp_path / "w.npy", 0 * X)
    np.testing.assert_array_equal(topi.compile(captured, "reference")(X), 2 * X)


def test_a_save_that_fails_leaves_the_old_file(module, file, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    file.write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ModuleFileError, match="No space left"):
        module.save(file)
    assert [*file.parent.iterdir()] == [file] and file.read_text() == "old"


def test_a_save_follows_a_link_and_keeps_the_mode(module, file):
    file.touch(0o600)
    (link := file.with_name("link")).symlink_to(file)
    module.save(link)
    assert link.is_symlink() and file.stat().st_size and file.stat().st_mode & 0o777 == 0o600


def test_a_path_that_is_no_file_is_refused(module, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for act in (module.save, topi.load):
        for path in (tmp_path, tmp_path / "pipe", tmp_path / "missing" / "m.topi"):
            with pytest.raises(ModuleFileError, match=r"cannot be (read|written)"):
                act(path)
        for path in (3, None, "", "a\0b"):
            with pytest.raises(genericfunc.ArgumentError, match="Expected a path"):
                act(path)


def test_a_file_cut_at_any_length_is_refused(module, file, no_code):
    module.save(file)
    content = memoryview(file.read_bytes())
    for length in range(1, len(content)):
        with pytest.raises(ModuleFileError, match="cut short"):
            save.from_bytes(content[:length])
    for length, cause in ((len(content) - 1, "model.topi is cut short"), (0, "empty")):
        os.truncate(file, length)
        with pytest.raises(ModuleFileError, match=cause):
            topi.load(file)


def test_a_file_altered_at_any_byte_is_refused(module, file, no_code):
    module.save(file)
    content = bytearray(file.read_bytes())
    for at in range(len(content)):
        content[at] ^= 2
        cause = (
            "not a saved" if at < 8 else "newer" if at < 16 else "cut short|altered" if at < 24 else "altered"
        )
        with pytest.raises(ModuleFileError, match=cause):
            save.from_bytes(content)
        content[at] ^= 2
    with pytest.raises(ModuleFileError, match="altered"):
        save.from_bytes(content + b"\0")


def test_a_newer_version_or_a_bad_header_is_refused(module, file, no_code):
    module.save(file)
    content = file.read_bytes()
    file.write_bytes(resealed(content[:8] + struct.pack("<Q", 3) + content[16:]))
    with pytest.raises(ModuleFileError, match="newer format version 3"):
        topi.load(file)
    file.write_bytes(resealed(content.replace(b'"storages"', b'"storagez"')))
    with pytest.raises(ModuleFileError, match="header is not valid"):
        topi.load(file)


@on_x86
def test_it_is_saved_for_another_cpu_and_refused_by_one_that_lacks_its_instructions(
    file, no_code, monkeypatch
):
    topi.compile(graph(), "cpu -mcpu=bdver2").save(file)
    monkeypatch.setattr(hardware, "_system_flags", lambda: {"sse2", "avx", "fma"})
    with pytest.raises(ModuleFileError, match=r"this CPU lacks: .*fma4.*xop"):
        topi.load(file)


@on_x86
def test_a_module_for_an_older_cpu_runs_here(file):
    loaded = reloaded(topi.compile(graph(), "cpu -mcpu=x86-64"), file)
    np.testing.assert_allclose(loaded(X), np.tanh(X @ W), atol=1e-5)


@pytest.mark.nvrtc
def test_it_is_saved_for_a_gpu_with_no_device(file):
    loaded = reloaded(topi.compile(graph(), "cuda -arch=sm_90"), file)
    assert {each.target for each in loaded.report().kernels} == {"cuda -arch=sm_90"}
    assert b"\x7fELF" in file.read_bytes()


def test_keys_that_a_later_writer_adds_are_passed_over(module, file):
    module.save(file)
    content = file.read_bytes()
    end = 64 + struct.unpack_from("<Q", content, 24)[0]
    header = json.loads(content[64:end])
    for table in ("inputs", "outputs", "storages", "programs", "steps", "partitions", "choices"):
        header[table] = [each | {"later": 1} for each in header[table]]
    text = json.dumps(header | {"later": 1}).encode()
    text += b" " * (-len(text) % 64)
    lengths = struct.pack("<QQ", len(content) - end + 64 + len(text), len(text))
    file.write_bytes(resealed(content[:16] + lengths + bytes(32) + text + content[end:]))
    assert np.array_equal(topi.load(file)(X), module(X))


@pytest.mark.parametrize("delegates", [None, "opencl", {"kind": "opencl"}])
def test_delegates_are_a_list(file, delegates):
    with pytest.raises(genericfunc.ArgumentError, match="delegates= is a list"):
        topi.load(file, delegates=delegates)
