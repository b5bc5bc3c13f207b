import gc
import os
import sys
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attrs
import ml_dtypes
import numpy as np
import pytest

import genericfunc
from genericfunc import Target
from targets.cpu.toolchain import CCompiler
from targets.errors import DeviceError
from targets.runtime.device import View
from targets.runtime.host import HOST, address_of

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

SOURCE = """
typedef union { void *pointer; long long integer; double real; } argument;
void store(const argument *arguments, void *parallel_for) {
    double *out = arguments[0].pointer;
    out[0] = MARK, out[1] = arguments[1].integer, out[2] = arguments[2].real;
}
void meet(const argument *arguments, void *parallel_for) {
    volatile long long *flags = arguments[0].pointer;
    flags[0] = 1;
    for (long long turn = 0; turn < 20000000000 && !flags[1]; turn++) continue;
    flags[2] = flags[1];
}
"""
GRID = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.fixture(scope="module")
def binaries():
    return [CCompiler(Target("cpu")).compile(SOURCE.replace("MARK", str(mark))) for mark in (0, 1)]


def mark_of(kernel):
    out = np.empty(3)
    HOST.launch(kernel, [HOST.unwrap(out), np.int64(0), np.float64(0)])
    return out[0]


@pytest.mark.parametrize("nbytes", [1, 100, 4096, (2 << 20) + 1])
def test_buffers_are_aligned_and_writable(nbytes):
    buffer = HOST.allocate(nbytes)
    buffer[:] = 1
    assert (buffer.ctypes.data % 64, buffer.nbytes, address_of(buffer)) == (0, nbytes, buffer.ctypes.data)


@pytest.mark.parametrize("nbytes", [1 << 60, 1 << 80])
def test_no_room_is_a_memory_error(nbytes):
    with pytest.raises(MemoryError, match="no room") as caught:
        HOST.allocate(nbytes)
    assert isinstance(caught.value, genericfunc.Error)


def test_copies_go_by_byte_offset():
    buffer, data = HOST.allocate(16), np.zeros(2, np.uint8)
    HOST.copy_in(buffer, np.arange(8, dtype=np.uint8), offset=4)
    HOST.copy_out(data, buffer, offset=6)
    assert data.tolist() == [2, 3]


@pytest.mark.parametrize(
    "array",
    [
        GRID,
        GRID.T,
        GRID[::-1, 1::2],
        GRID[2, 3, ...],
        GRID[:0],
        GRID > 3,
        GRID.astype(ml_dtypes.bfloat16)[:, ::-2],
        GRID.astype(ml_dtypes.bfloat16)[1, 1, ...],
        np.broadcast_to(GRID[0], (3, 6)),
    ],
)
def test_wrapping_undoes_unwrapping(array):
    back = HOST.wrap(HOST.unwrap(array))
    assert type(back) is np.ndarray
    assert (back.dtype, back.shape, back.flags.writeable) == (array.dtype, array.shape, array.flags.writeable)
    assert np.array_equal(back, array)
    assert np.shares_memory(back, array) or not array.size


def test_only_numpy_arrays_of_whole_elements_unwrap():
    assert HOST.unwrap([1.0]) is None
    with pytest.raises(DeviceError, match="whole"):
        HOST.unwrap(np.zeros(3, "u1,f4")["f1"])


def test_an_empty_view_needs_no_buffer():
    assert HOST.wrap(View(HOST, None, (2, 0), GRID.dtype, (0, 1))).shape == (2, 0)


def test_every_slice_of_a_wrapped_array_keeps_the_owner_alive():
    owner = set()
    watch = weakref.ref(owner)
    part = HOST.wrap(View(HOST, HOST.allocate(64), (4, 4), GRID.dtype, (4, 1), owner=owner))[1:].T
    del owner
    assert watch() is not None
    del part
    assert watch() is None


def test_two_views_of_one_array_are_located_in_one_space():
    (space, start), (other_space, later) = (HOST.locate(HOST.unwrap(array)) for array in (GRID, GRID[1:]))
    assert (space, later - start) == (other_space, 24)


def test_a_kernel_gets_first_elements_and_whole_scalars(binaries):
    (kernel,) = HOST.load(binaries[1], ["store"])
    out = np.zeros(5)
    HOST.launch(kernel, [attrs.evolve(HOST.unwrap(out), offset=2), np.int64(-(2**40)), np.float64(0.1)])
    assert out.tolist() == [0, 0, 1, -(2**40), 0.1]


def test_python_runs_while_a_kernel_does(binaries):
    (kernel,) = HOST.load(binaries[0], ["meet"])
    flags = np.zeros(3, np.int64)
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(HOST.launch, kernel, [HOST.unwrap(flags)])
        while not (flags[0] or running.done()):
            continue
        flags[1] = 1
    assert flags[2] == 1


@pytest.mark.parametrize("memory_files", [True, False])
def test_libraries_with_the_same_names_are_never_confused(binaries, monkeypatch, memory_files):
    if not memory_files:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    kernels = [HOST.load(binaries[number % 2], ["store"])[0] for number in range(6)]
    del kernels[:2]
    assert [mark_of(kernel) for kernel in kernels] == [0, 1, 0, 1]


@on_linux
def test_loading_needs_no_temporary_folder(binaries, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert mark_of(HOST.load(binaries[1], ["store"])[0]) == 1


@on_linux
def test_loading_leaks_neither_descriptors_nor_mappings(binaries):
    def held():
        gc.collect()
        return len(os.listdir("/proc/self/fd")), Path("/proc/self/maps").read_text().count(
            "memfd:genericfunc"
        )

    descriptors, mappings = held()
    kernels = [HOST.load(binaries[0] + bytes(padding), ["store"]) for padding in range(1, 20)]
    assert held()[0] == descriptors and held()[1] > mappings
    del kernels
    assert held() == (descriptors, mappings)


def test_bad_bytes_and_unknown_names_are_errors(binaries):
    with pytest.raises(DeviceError, match="could not be loaded"):
        HOST.load(b"not a library", ["store"])
    with pytest.raises(DeviceError, match="'absent'"):
        HOST.load(binaries[0], ["absent"])


def test_by_default_started_copies_are_over_at_once_and_nothing_is_recorded():
    buffer, staged = HOST.allocate(8), HOST.staging(4)
    staged[:] = 1, 2, 0, 0
    HOST.start_copy_in(buffer, staged[:2], offset=3)()
    HOST.start_copy_out(staged[2:], buffer, offset=3)()
    assert staged.tolist() == [1, 2, 1, 2]
    assert not HOST.can_record and HOST.record(pytest.fail) is None
