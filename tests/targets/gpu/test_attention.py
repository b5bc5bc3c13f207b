"""Attention whose keys stream past its rows, in many spellings, against the reference."""

import numpy as np
import pytest

import targets
import topi
from genericfunc import Target
from schedules import dtypes, knobs, schedule_auto, te
from targets.gpu import attention, attention_block
from tests.schedules.generic.test_strips import MASKED, built_in, drawn, kernel_smoothing
from tests.schedules.running import shape_of


def built(function, *shapes, dtype="float32"):
    inputs = [te.placeholder(shape, dtype) for shape in shapes]
    out = function(*inputs)
    kernel = targets.build(schedule_auto(out), [*inputs, out])
    plain = targets.build(te.create_schedule(out), [*inputs, out], "reference")

    def check(*arrays, sizes=None, tolerance=1e-4):
        found, expected = (np.empty(shape_of(out, sizes or {}), dtypes.to_numpy(out.dtype)) for _ in range(2))
        kernel(*arrays, found), plain(*arrays, expected)
        np.testing.assert_allclose(found.astype(float), expected.astype(float), rtol=tolerance)

    return kernel._executable.program, kernel.source, check


def holds_scores(program, count):
    return any(buffer.length >= count for buffer in program.temporaries)


@pytest.mark.parametrize("name", MASKED)
def test_masked_keys_are_skipped_and_hide_no_nan(gpu, name, monkeypatch):
    monkeypatch.setattr(attention, "_WORTH_SKIPPING", 0)
    q, k, v = drawn(2, 130, 130, 8, 8)
    k, v = k[:1], v[:1]
    program, _, check = built(MASKED[name], q.shape, k.shape, v.shape)
    assert not holds_scores(program, 130 * 130)
    for spoiled, value in ((q, 0.5), (q, -3e10), (k, np.nan), (v, np.inf)):
        kept, spoiled[0, 100, 3] = spoiled[0, 100, 3], value
        check(q, k, v)
        spoiled[0, 100, 3] = kept


def rounded_weights(q, k, v):
    return topi.matmul(topi.softmax(topi.matmul(q, topi.matrix_transpose(k))), v)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("attend", "dtype", "sizes"),
    [
        (topi.scaled_dot_product_attention, "float16", (2, 70, 100, 40, 24)),
        (built_in, "bfloat16", (2, 70, 70, 32, 32)),
        (rounded_weights, "float16", (2, 20, 90, 16, 16)),
        (built_in, "float16", (3, 200, 200, 64, 64)),
        (topi.scaled_dot_product_attention, "bfloat16", (2, 70, 130, 128, 128)),
    ],
    ids=["plain", "causal", "rounded_weights", "causal, whole bands", "two bands"],
)
def test_halves_take_the_tensor_cores_twice(attend, dtype, sizes):
    arrays = [each.astype(dtypes.to_numpy(dtype)) for each in drawn(*sizes)]
    with Target("cuda"):
        program, source, check = built(attend, *(each.shape for each in arrays), dtype=dtype)
    assert len(program.kernels) == 1 and f"pack_{dtype}" in source
    check(*arrays, tolerance=2**-7 if dtype == "bfloat16" else 2**-9)


@pytest.mark.cuda
@pytest.mark.parametrize("name", MASKED)
@pytest.mark.long
def test_halves_are_masked_at_the_edges_and_between_them(name, monkeypatch):
    monkeypatch.setattr(attention, "_WORTH_SKIPPING", 0)
    monkeypatch.setattr(attention_block, "cores", lambda: 3)  # So that the last band of heads is short.
    q, k, v = drawn(3, 200, 200, 16, 16)
    arrays = [each.astype("float16") for each in (q, k[:1], v[:1])]
    with Target("cuda"):
        _, _, check = built(MASKED[name], *(each.shape for each in arrays), dtype="float16")
    check(*arrays, tolerance=2**-9)


@pytest.mark.cuda
def test_the_weights_of_a_few_keys_are_not_rounded():
    arrays = [each.astype("float16") for each in drawn(6, 4, 6, 8, 8)]
    with Target("cuda"):
        _, source, check = built(built_in, *(each.shape for each in arrays), dtype="float16")
    assert "pack_float16" not in source
    check(*arrays, tolerance=2**-10)


def test_few_rows_share_the_keys_among_blocks(gpu):
    queries, keys = te.var("queries"), te.var("keys")
    shapes = (2, queries, 16), (2, keys, 16), (2, keys, 16)
    program, _, check = built(topi.scaled_dot_product_attention, *shapes)
    assert program.kernels[-1].label.endswith("parts")
    for rows, length in ((1, 1500), (3, 0), (40, 50)):
        q, k, v = drawn(2, rows, length, 16, 16)
        check(20 * q, k, v, sizes={queries: rows, keys: length})


@pytest.mark.parametrize("attend", [topi.scaled_dot_product_attention, rounded_weights])
def test_one_query_shares_its_keys_among_blocks(gpu, attend):
    arrays = drawn(3, 1, 1100, 16, 24)
    program, _, check = built(attend, *(each.shape for each in arrays))
    assert [int(kernel.threads["blockIdx.x"]) for kernel in program.kernels] == [12, 3]
    check(*arrays)


@pytest.mark.cuda
def test_a_part_with_no_keys_still_awaits_its_rows():
    arrays = drawn(1, 2, 2600, 16, 16)  # Ten parts of five steps, of which there are 41.
    with Target("cuda"):
        program, _, check = built(topi.scaled_dot_product_attention, *(each.shape for each in arrays))
    assert program.kernels[-1].label.endswith("parts")
    check(*arrays)


def test_transposed_queries_rescale_their_own_rows(gpu):
    def attend(q, k, v):
        return topi.scaled_dot_product_attention(topi.matrix_transpose(q), k, v)

    q, k, v = drawn(1, 64, 200, 8, 8)
    with knobs.setting({}) as offered:
        schedule_auto(attend(*map(te.placeholder, (q.mT.shape, k.shape, v.shape))))
    _, tallest, *_ = offered.choices["tile"]
    with knobs.setting({"tile": tallest}) as settings:
        _, _, check = built(attend, q.mT.shape, k.shape, v.shape)
    assert settings.chosen == settings.wanted
    check(np.ascontiguousarray(20 * q.mT), k, v)


@pytest.mark.opencl
def test_a_sum_over_many_keys_stays_exact():
    q, k, v = (np.full((2, rows, 8), 0.1, "float32") for rows in (4, 60_000, 60_000))
    k[:, 0] = 3
    with Target("opencl"):
        built(topi.scaled_dot_product_attention, q.shape, k.shape, v.shape)[2](q, k, v, tolerance=1e-6)


def test_its_blocks_keep_to_the_shared_memory_that_there_is():
    for limit in range(28_000, 36_000, 1500):
        with Target(f"opencl -max_shared_memory_per_block={limit}"):
            program, _, _ = built(MASKED["causal"], (4, 4096, 16), (4, 4096, 16), (4, 4096, 16))
        assert not holds_scores(program, 4096**2)


def test_one_querys_result_may_be_read_many_times(gpu):
    def repeated(q, k, v):
        mixed = topi.scaled_dot_product_attention(q, k, v)
        return te.compute((*mixed.shape, 3), lambda h, i, c, r: mixed[h, i, c] * r.astype("float32"))

    arrays = drawn(3, 1, 300, 16, 16)
    built(repeated, *(each.shape for each in arrays))[2](*arrays)


def test_any_row_reductions_take_as_many_passes_as_they_need(gpu):
    def rescaled(q, k, v):
        scores = topi.matmul(q, topi.matrix_transpose(k))
        return topi.matmul(topi.softmax(topi.divide(scores, topi.mean(scores, axis=-1, keepdims=True))), v)

    for attend in (kernel_smoothing, rescaled):
        arrays = drawn(2, 30, 70, 9, 20)
        program, _, check = built(attend, *(each.shape for each in arrays))
        assert len(program.kernels) == 1
        check(*arrays)


@pytest.mark.opencl
def test_no_thread_races_another(oclgrind):
    script = """
from tests.targets.gpu.test_attention import *
with Target("opencl"):
    arrays = drawn(2, 9, 70, 8, 8)
    program, _, check = built(built_in, *(each.shape for each in arrays))
    assert len(program.kernels) == 1
    check(*arrays)
"""
    assert oclgrind(script) == ""
