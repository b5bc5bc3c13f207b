"""What a warm call asks of CUDA, and which of its copies and kernels wait for which."""

import collections
import itertools

import numpy as np
import pytest

import topi
from schedules import BoundsError, te
from tests.simulator import abi, api

TABLE = np.arange(24, dtype="float32").reshape(6, 4)
IDS = np.array([5, 0, 2])
UPLOAD, DOWNLOAD = 1, 2


def model(ids, scale):
    """It starts with a checked gather, and both its ends use the caller's arrays."""
    rows = topi.cumulative_sum(topi.take(TABLE, ids, axis=0), axis=0)
    return rows, topi.cumulative_sum(topi.cumulative_sum(rows * 2, axis=1), axis=0) * scale


def batch(step, length=3):
    return (np.resize(IDS, length) + step) % 6, np.full(4, step + 1, "float32")


def is_right(results, step, length=3):
    ids, scale = batch(step, length)
    rows = TABLE[ids].cumsum(0)
    expected = rows, (rows * 2).cumsum(1).cumsum(0) * scale
    found = (each if isinstance(each, np.ndarray) else each.get() for each in results)
    return all(map(np.array_equal, found, expected))


@pytest.fixture(scope="module")
def graph():
    return topi.capture(model, te.placeholder((te.var("n"),), "int64"), te.placeholder((4,)))


@pytest.fixture
def module(graph):
    return topi.compile(graph, "cuda")


@pytest.fixture
def around(monkeypatch):
    """``action(function, *arguments)`` runs in place of one of CUDA's functions."""

    def replace(name, action):
        function = abi.FUNCTIONS[name]
        monkeypatch.setitem(abi.FUNCTIONS, name, lambda *arguments: action(function, *arguments))

    return replace


@pytest.fixture
def log(cupy, around):
    """The launches, copies and allocations, and those waits of the host that found work to wait for."""
    entries = []
    words = {
        "cuLaunchKernel": "kernel",
        "cudaGraphLaunch": "graph",
        "cudaGraphInstantiate": "record",
        "cudaMemcpyAsync": "copy",
        "cudaMemsetAsync": "fill",
        "cudaHostAlloc": "pin",
        "cudaStreamSynchronize": "wait",
        "cudaDeviceSynchronize": "wait",
    }
    for name, word in words.items():
        around(name, lambda function, *given, word=word: (entries.append(word), function(*given)))

    def waiting(function, event):
        before = [len(stream.pending) for stream in api.stream_at(0).peers]
        function(event)
        entries.extend(["wait"] * (before != [len(stream.pending) for stream in api.stream_at(0).peers]))

    class Allocations(cupy.cuda.MemoryHook):
        def malloc_preprocess(self, **_):
            entries.append("allocate")

    around("cudaEventSynchronize", waiting)
    with Allocations():
        yield entries


@pytest.fixture
def carriers(around):
    """The simulator's stream of each copy, by its direction."""
    streams = collections.defaultdict(list)

    def copying(function, to, source, size, direction, handle):
        streams[direction].append(api.stream_at(handle))
        function(to, source, size, direction, handle)

    around("cudaMemcpyAsync", copying)
    return streams


@pytest.mark.simulator
def test_a_warm_call_on_the_cards_arrays_is_one_graph_wherever_they_lie(cupy, module, log):
    inputs, kept = [list(map(cupy.asarray, batch(step))) for step in range(6)], []
    for step, arrays in enumerate(inputs):
        log.clear()
        kept.append(module(*arrays))
        assert step < 2 or log == ["allocate", "allocate", "graph", "copy", "wait"]  # Outputs, and statuses.
    assert all(map(is_right, kept, range(6)))


@pytest.mark.simulator
def test_a_warm_call_on_host_arrays_is_one_graph_and_one_wait(module, log):
    for step in range(5):
        log.clear()
        assert is_right(module(*batch(step)), step)
        assert step < 2 or log == [*["copy"] * 2, "graph", *["copy"] * 3, "wait"]


@pytest.mark.simulator
def test_a_warm_eager_call_waits_once_however_many_of_its_kernels_check_indices(cupy, log):
    parts = np.ones(3, "float32"), np.array([0, 2, 1]), np.array([0, 2, 3])
    matrix, x = topi.sparse.CSR(*map(cupy.asarray, parts), (2, 3)), cupy.asarray(TABLE[1, :3])
    topi.matmul(matrix, x)
    log.clear()
    result = topi.matmul(matrix, x)
    assert log.count("kernel") > 1 and [each for each in log if each in ("copy", "wait")] == ["copy", "wait"]
    assert result.get().tolist() == [10, 5]


@pytest.mark.cuda
def test_queued_replays_keep_their_addresses_even_of_inputs_that_were_once_one_array(cupy):
    def sums(a, b):
        return topi.cumulative_sum(topi.cumulative_sum(a, axis=0) - b * 2, axis=1)

    module = topi.compile(topi.capture(sums, TABLE, TABLE), "cuda")
    pairs = [(0, 0), (0, 0), (0, 1), (2, 1), (1, 1), (1, 2)]
    arrays = [cupy.asarray(TABLE + step) for step in range(3)]
    for (a, b), result in zip(pairs, [module(arrays[a], arrays[b]) for a, b in pairs], strict=True):
        np.testing.assert_array_equal(result.get(), ((TABLE + a).cumsum(0) - (TABLE + b) * 2).cumsum(1))


@pytest.mark.simulator
def test_a_driver_that_refuses_to_amend_a_graph_costs_only_time(cupy, module, around):
    def refuse(function, *_):
        raise abi.CudaError(abi.Status.NOT_SUPPORTED)

    around("cuGraphExecKernelNodeSetParams_v2", refuse)
    kept = [module(*map(cupy.asarray, batch(step))) for step in range(5)]
    assert all(map(is_right, kept, range(5)))


@pytest.mark.simulator
def test_a_batch_is_copied_while_its_neighbours_kernels_are_pending(module, carriers, around, log):
    list(module.map(map(batch, range(4))))
    kernels, seen = api.stream_at(0), []

    def before_the_first_wait(function, event):
        if not seen:  # Two batches are queued, and nothing has run.
            queued = len(kernels.pending)
            carriers[UPLOAD][-1].run()
            seen.append(queued and len(kernels.pending) == queued)
        function(event)

    around("cudaEventSynchronize", before_the_first_wait)
    carriers.clear(), log.clear()
    for step, results in enumerate(module.map(map(batch, range(4)))):
        assert is_right(results, step)
        assert bool(kernels.pending) == (step < 3)  # Its download did not wait for the next batch,
        kernels.run()
        assert bool(carriers[DOWNLOAD][-1].pending) == (step < 3)  # whose kernels wait for no download.
    assert seen == [True] and len({kernels, *carriers[UPLOAD], *carriers[DOWNLOAD]}) == 3
    assert collections.Counter(log) == {"copy": 20, "graph": 4, "wait": 4}


@pytest.mark.simulator
@pytest.mark.parametrize("is_for_an_upload", [True, False])
def test_each_wait_between_streams_is_needed(module, around, is_for_an_upload):
    list(module.map(map(batch, range(4))))
    around(
        "cudaStreamWaitEvent",
        lambda function, handle, *rest: (not handle) == is_for_an_upload or function(handle, *rest),
    )
    assert not all(map(is_right, module.map(map(batch, range(4, 8))), range(4, 8)))


@pytest.mark.simulator
@pytest.mark.parametrize("hasty", ["nothing", "uploads", "kernels"])
def test_results_are_right_whichever_stream_runs_ahead(request, module, around, hasty):
    if hasty == "uploads":
        request.getfixturevalue("hasty_uploads")
    elif hasty == "kernels":
        around("cudaMemcpyAsync", lambda function, *given: (function(*given), api.stream_at(0).run()))
    lengths = [1, 1, 9, 9, 1, 20, 20, 0, 2, 20, 9, 1]
    results = list(module.map(itertools.starmap(batch, enumerate(lengths))))
    assert all(map(is_right, results, itertools.count(), lengths))


@pytest.fixture
def hasty_uploads(around):
    """Each upload on a stream of its own runs as soon as it may."""

    def copying(function, to, source, size, direction, handle):
        function(to, source, size, direction, handle)
        if direction == UPLOAD and handle:
            api.stream_at(handle).run()

    around("cudaMemcpyAsync", copying)


@pytest.mark.simulator
def test_an_upload_waits_for_an_earlier_call_that_still_uses_its_buffer(cupy, hasty_uploads):
    """A call on the card's arrays leaves its last kernel queued, on memory that it sent from the host."""

    def function(a, b, c):
        return topi.cumulative_sum(topi.abs(a + b + c), axis=1)

    options = {"delegates": ["cpu"], "pin": {topi.abs: "cpu"}, "exclude": [topi.add, topi.cumulative_sum]}
    module = topi.compile(topi.capture(function, TABLE, TABLE, TABLE), "cuda", **options)
    for _ in range(2):
        pending = module(*[cupy.asarray(TABLE)] * 3)
        (result,) = module.map([[TABLE + 1] * 3])
        np.testing.assert_array_equal(result, (3 * TABLE + 3).cumsum(1))
        np.testing.assert_array_equal(pending.get(), (3 * TABLE).cumsum(1))


@pytest.mark.simulator
def test_an_upload_waits_for_the_last_user_of_memory_that_is_new_from_the_pool(cupy, module, hasty_uploads):
    lengths = [1, 1, 9, 9, 17, 17]

    def batches():
        for step, length in enumerate(lengths):
            used = [cupy.zeros(4) for _ in range(8)]
            del used
            yield batch(step, length)

    cupy.get_default_memory_pool().free_all_blocks()
    assert all(map(is_right, module.map(batches()), range(6), lengths))


@pytest.mark.simulator
def test_a_delegates_copies_leave_the_kernels_stream_where_there_are_kernels_to_overlap(carriers):
    def function(a, b):
        first = topi.cumulative_sum(a, axis=0)
        return topi.abs(first), topi.cumulative_sum(first + topi.abs(b), axis=1)

    pin = {topi.cumulative_sum: "cuda", topi.add: "cuda", topi.abs: "cpu"}
    module = topi.compile(topi.capture(function, TABLE, TABLE), "cpu", delegates=["cuda"], pin=pin)
    for step in range(3):
        carriers.clear()
        a, b = TABLE + step, -TABLE * step
        results = module(a, b)
        assert all(map(np.array_equal, results, (a.cumsum(0), (a.cumsum(0) - b).cumsum(1))))
    assert [each is api.stream_at(0) for each in carriers[UPLOAD]] == [True, False]
    assert [each is api.stream_at(0) for each in carriers[DOWNLOAD]] == [False, True]


@pytest.mark.cuda
def test_a_stream_of_batches_follows_the_callers_streams_and_leaves_nothing_held(cupy, graph, bytes_in_use):
    module = topi.compile(graph, "cuda")
    results = module.map(map(batch, itertools.count()))
    for step in range(6):
        with cupy.cuda.Stream(non_blocking=True):
            assert is_right(next(results), step)
    with pytest.raises(BoundsError):
        list(module.map([batch(0), (IDS + 9, batch(0)[1]), batch(2)]))
    del results, module
    topi.asarray(IDS, "cuda").device.synchronize()
    assert not bytes_in_use()


@pytest.mark.simulator
def test_two_cards_can_be_delegates_of_one_module():
    def function(x):
        return topi.cumulative_sum(topi.abs(x), axis=0)

    cards = ["cuda", "cuda -index=1"]
    pin = dict(zip((topi.abs, topi.cumulative_sum), cards, strict=True))
    module = topi.compile(topi.capture(function, TABLE), "cpu", delegates=cards, pin=pin)
    for step, result in enumerate(module.map(-TABLE * step for step in range(5))):
        np.testing.assert_array_equal(result, (TABLE * step).cumsum(0))
    assert {each.target for each in module.profile(TABLE).steps} == {*cards, "copies"}
