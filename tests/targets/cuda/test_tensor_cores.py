"""Products of halves, checked as far as they can be with no card, and then on one."""

import ctypes
import functools
import subprocess

import numpy as np
import pytest

import targets
import topi
from genericfunc import Target
from schedules import lower, schedule_auto, te
from schedules.ir.expr import evaluate
from schedules.ir.loops import Evaluate, If, Let, statements
from targets.cuda import tensor_cores
from targets.gpu import matrix_instruction
from tests.schedules.running import check, matmul

M, N, K = te.var("m"), te.var("n"), te.var("depth")
SIZES = {M: 37, N: 50, K: 41}, {M: 1, N: 3, K: 64}


def applied(function, *shapes):
    def define(dtype):
        inputs = [te.placeholder(shape, dtype, f"x{at}") for at, shape in enumerate(shapes)]
        return [*inputs, function(*inputs)]

    return define


CASES = {
    "plain": functools.partial(matmul, 64, 64, 64),
    "transposed": applied(lambda a, b: topi.einsum("ki,jk->ij", a, b), (48, 32), (40, 48)),
    "batched": applied(topi.matmul, (3, 20, 32), (3, 32, 24)),
    "odd": functools.partial(matmul, 37, 51, 19),
    "symbolic": functools.partial(matmul, M, N, K),
    "epilogue": applied(lambda *operands: topi.relu(topi.linear(*operands)), (33, 40), (24, 40), (24,)),
    "convolution": applied(lambda x, w: topi.conv2d(x, w, padding=1), (2, 3, 7, 7), (10, 3, 3, 3)),
}
every_case = pytest.mark.parametrize(
    ("case", "dtype"),
    [*((case, "float16") for case in CASES), ("plain", "bfloat16"), ("epilogue", "bfloat16")],
)


def built(args, spec):
    with Target(spec):
        return targets.build(schedule_auto(args[-1]), args)


@pytest.mark.nvrtc
@every_case
def test_products_of_halves_compile_to_the_matrix_instruction(case, dtype):
    args = CASES[case](dtype)
    assert f".f32.{'bf16' if dtype == 'bfloat16' else 'f16'}." in built(args, "cuda -arch=sm_80").source


@pytest.mark.nvrtc
@pytest.mark.parametrize(("arch", "dtype"), [("sm_75", "float16"), ("sm_80", "float32")])
def test_older_cards_and_wider_types_do_without(arch, dtype):
    assert "mma" not in built(matmul(32, 32, 32, dtype), f"cuda -arch={arch}").source


@pytest.mark.cuda
@pytest.mark.parametrize(("m", "n"), [(8, 64), (200, 2), (200, 3)])
def test_a_side_that_is_shorter_than_a_warps_tile_is_padded(m, n):
    args = matmul(m, n, 16, "float16")
    with Target("cuda"):
        assert "mma" in check(schedule_auto(args[-1]), args).source


@pytest.mark.cuda
@every_case
def test_products_of_halves_are_right_on_a_card(case, dtype):
    args = CASES[case](dtype)
    with Target("cuda"):
        check(schedule_auto(args[-1]), args, None, *SIZES)


PLAIN_LOOPS = """
for (int i = 0; i < 2; i++)
  for (int j = 0; j < 2; j++)
    for (int k = 0; k < 16; k++)
      sums[i * sums_stride0 + j * sums_stride1] +=
        WIDEN(rows + i * rows_stride0 + k) * WIDEN(columns + j * columns_stride0 + k);
"""
WIDEN = {"float16": "vload_half(0, (const __local half *)(p))", "bfloat16": "as_float((uint)*(p) << 16)"}


def stand_in(dtype):
    prelude = f"#define WIDEN(p) {WIDEN[dtype]}"
    return te.intrinsic(tensor_cores.mma(dtype).output, PLAIN_LOOPS, "stand_in", prelude=prelude)


def simulate():
    for case, dtype in [("symbolic", "float16"), ("epilogue", "bfloat16"), ("convolution", "float16")]:
        args = CASES[case](dtype)
        with Target("opencl"), matrix_instruction.scoped("opencl", stand_in):
            assert "stand_in" in check(schedule_auto(args[-1]), args, None, SIZES[0]).source


@pytest.mark.opencl
@pytest.mark.long
def test_the_schedule_is_right_with_plain_loops_for_the_instruction(oclgrind):
    assert oclgrind("from tests.targets.cuda.test_tensor_cores import simulate\nsimulate()") == ""


def calls(block, values):
    """The operands of the instructions that one thread runs, as numbers, with every loop cut to two trips."""
    for statement in block:
        if not any(isinstance(inner, Evaluate) and inner.intrinsic for inner in statements((statement,))):
            if isinstance(statement, Let) and not statement.value.reads:
                values = {**values, statement.variable: evaluate(statement.value, values)}
        elif isinstance(statement, Evaluate):
            yield [
                evaluate(getattr(operand, "index", operand), values) for operand in statement.value.operands
            ]
        elif isinstance(statement, If):
            yield from calls(
                statement.then if evaluate(statement.condition, values) else statement.otherwise, values
            )
        else:
            trips = range(evaluate(statement.start, values), evaluate(statement.stop, values))
            for trip in (
                [values[statement.kind]] if statement.kind == "threadIdx.x" else {*trips[:1], *trips[-1:]}
            ):
                yield from calls(statement.body, {**values, statement.variable: trip})


@pytest.mark.parametrize("case", [*CASES, (4000, 4001, 70), (9, 40, 16), (40, 9, 16)], ids=str)
def test_a_whole_warp_reaches_each_instruction_with_the_rows_and_columns_that_it_assumes(case):
    args = CASES[case]("float16") if case in CASES else matmul(*case, "float16")
    with Target("cuda -arch=sm_80"), matrix_instruction.scoped("cuda", stand_in):
        kernels = lower(schedule_auto(args[-1]), args, warp_size=32).kernels
    kernel = next(x for x in kernels if " by " in x.label and evaluate(x.extents[0], SIZES[0]))
    count = int(kernel.threads["threadIdx.x"])
    assert count % 32 == 0 and kernel.threads.keys() == {"blockIdx.x", "threadIdx.x"}
    sizes = {**SIZES[0], **{size: evaluate(value, SIZES[0]) for size, value in kernel.derived.items()}}
    for warp in {0, count - 32}:
        lanes = [list(calls(kernel.body, {**sizes, "threadIdx.x": warp + lane})) for lane in range(32)]
        assert len(set(map(len, lanes))) == 1
        if warp and not lanes[0]:  # It lies wholly outside the result.
            continue
        *_, rows, row_step, row_term, columns, column_step, column_term = np.transpose(lanes, (2, 1, 0))
        g, t = np.divmod(np.arange(32), 4)
        assert (row_term == 1).all() and (column_term == 1).all() and (row_step % 16 == 0).all()
        assert (rows == rows[:, :1] + g * row_step // 8).all()
        assert (columns == columns[:, :1] + 2 * t * column_step).all()
        assert not ((rows | columns | column_step) % 2).any()


RECORDER = """
static struct { int x; } threadIdx;
static unsigned *fragments;
static float *results;
#define MMA(d0, d1, d2, d3, ...) do { \\
  unsigned given[] = {__VA_ARGS__}; \\
  for (int i = 0; i < 6; i++) fragments[i] = given[i]; \\
  d0 += results[0]; d1 += results[1]; d2 += results[2]; d3 += results[3]; } while (0)
void thread(int x, unsigned *f, float *r, float *sums, unsigned short *rows, unsigned short *columns) {
  long sums_stride0 = 8 * 8, sums_stride1 = 1, rows_stride0 = 8 * 24, columns_stride0 = 40;
  threadIdx.x = x, fragments = f, results = r;
  CODE
}
"""


def test_the_fragments_lie_as_the_ptx_manual_says(tmp_path):
    (tmp_path / "warp.c").write_text(RECORDER.replace("CODE", tensor_cores.CODE))
    subprocess.run(["cc", "-shared", "-fPIC", "warp.c", "-o", "warp.so"], cwd=tmp_path, check=True)
    thread = ctypes.CDLL(str(tmp_path / "warp.so")).thread
    chance = np.random.default_rng(0)
    rows, columns = (chance.integers(-9, 9, shape).astype("float16") for shape in ((16, 24), (8, 40)))
    fragments, sums = np.zeros((32, 12), "float16"), np.zeros((16, 8), "float32")

    def warp(results):
        for lane in range(32):
            g, t = divmod(lane, 4)
            arrays = fragments[lane], results[lane], sums[g, 2 * t :], rows[g], columns[2 * t]
            thread(64 + lane, *(ctypes.c_void_p(array.ctypes.data) for array in arrays))

    warp(np.zeros((32, 4), "float32"))
    g, t = np.divmod(np.arange(32)[:, None], 4)
    a, b, i, j = np.zeros((16, 16)), np.zeros((16, 8)), np.arange(8), np.arange(4)
    a[g + 8 * (i // 2 % 2), 2 * t + i % 2 + 8 * (i // 4)] = fragments[:, :8]
    b[2 * t + j % 2 + 8 * (j // 2), g] = fragments[:, 8:]
    warp(np.ascontiguousarray((a @ b)[g + 8 * (j // 2), 2 * t + j % 2], "float32"))
    assert np.array_equal(sums, rows[:, :16].astype(float) @ columns[:, :16].T)
