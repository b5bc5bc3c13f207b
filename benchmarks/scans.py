"""Running totals, recurrences and scatters, beside NumPy, PyTorch, Numba and ONNX Runtime."""

import importlib.util
from collections.abc import Iterator

import numpy as np

import topi
from benchmarks.harness import Case
from benchmarks.peers import Run, eager_torch, fresh, random
from schedules import te

ITERATIONS = 256


def running_sum(shape: tuple[int, ...], axis: int) -> Case:
    x = np.abs(random(*shape))
    peers = {"NumPy": lambda: np.cumsum(x, axis)} | eager_torch(lambda torch, x: torch.cumsum(x, axis), x)
    ours = fresh(lambda x: topi.cumulative_sum(x, axis), x)
    return Case(f"running sum along axis {axis} of {shape}", ours, peers, tolerance=1e-3)


def tanh_rnn(x, w):
    h, k = te.placeholder(x.shape, name="h"), te.reduce_axis((0, w.shape[0]))
    first = te.compute((1, *x.shape[1:]), lambda t, b, j: te.tanh(x[0, b, j]))
    step = te.compute(x.shape, lambda t, b, j: te.tanh(te.sum(h[t - 1, b, k] * w[k, j], k) + x[t, b, j]))
    return te.scan(first, step, h)


def tanh_rnn_in_numpy(x, w):
    h = np.empty_like(x)
    np.tanh(x[0], out=h[0])
    for t in range(1, len(x)):
        np.tanh(h[t - 1] @ w + x[t], out=h[t])
    return h


def escape_times(real, imaginary):
    shape, types = (ITERATIONS + 1, *real.shape), ("float32", "float32", "int32")
    x, y, count = states = [te.placeholder(shape, dtype) for dtype in types]

    def step(t, *at):
        a, b = x(t - 1, *at), y(t - 1, *at)
        stays = a * a + b * b <= 4
        return (
            te.if_then_else(stays, a * a - b * b + real[at], a),
            te.if_then_else(stays, 2 * a * b + imaginary[at], b),
            count(t - 1, *at) + stays.astype("int32"),
        )

    first = te.compute((1, *real.shape), lambda *_: [te.const(0, dtype) for dtype in types])
    counts = te.scan(first, te.compute(shape, step), states)[2]
    return te.compute(real.shape, lambda *at: counts(ITERATIONS, *at))


def escape_times_in_numba(real: np.ndarray, imaginary: np.ndarray) -> dict[str, Run]:
    if not importlib.util.find_spec("numba"):
        return {}
    import numba

    def loops(real, imaginary):
        counts = np.zeros(real.shape, np.int32)
        for i in numba.prange(real.shape[0]):
            for j in range(real.shape[1]):
                a, b, count = np.float32(0), np.float32(0), 0
                while count < ITERATIONS and a * a + b * b <= 4:
                    a, b, count = (
                        a * a - b * b + real[i, j],
                        np.float32(2) * a * b + imaginary[i, j],
                        count + 1,
                    )
                counts[i, j] = count
        return counts

    serial, parallel = numba.njit(loops), numba.njit(loops, parallel=True)
    return {"Numba": lambda: serial(real, imaginary), "Numba, parallel": lambda: parallel(real, imaginary)}


def layer(kind: str, steps: int, batch: int, width: int, direction: str = "forward") -> Case:
    """A model of one recurrent layer, with as many inputs as hidden units."""
    import onnx

    gates, sides = {"GRU": 3, "LSTM": 4}[kind], 2 if direction == "bidirectional" else 1
    x, shape = random(steps, batch, width), (sides, gates * width, width)
    weights = {"W": random(*shape), "R": random(*shape)[..., ::-1], "B": random(sides, 2 * gates * width)}
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(kind, ["X", *weights], ["Y"], hidden_size=width, direction=direction)],
        kind,
        [onnx.helper.make_tensor_value_info("X", onnx.TensorProto.FLOAT, x.shape)],
        [onnx.helper.make_tensor_value_info("Y", onnx.TensorProto.FLOAT, None)],
        [onnx.numpy_helper.from_array(data / width**0.5, name) for name, data in weights.items()],
    )
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=9)
    module, peers = topi.compile(topi.onnx.load(model)), {}
    if importlib.util.find_spec("onnxruntime"):
        from benchmarks.models import session_of

        session = session_of(model.SerializeToString())
        peers["ONNX Runtime"] = lambda: session.run(None, {"X": x})[0]
    name = f"{kind}, {direction}, {steps} steps of {batch} x {width}"
    return Case(name, lambda: module(x), peers, tolerance=1e-4)


def row_updates(x: np.ndarray, rows: np.ndarray, values: np.ndarray) -> Case:
    def ours(x, rows, values):
        y = topi.exp(x)
        for shift in range(4):
            y = topi.scatter(y, rows + shift, values)
        return y

    def in_place():
        y = np.exp(x)
        for shift in range(4):
            y[rows[:, 0] + shift] = values
        return y

    module = topi.compile(topi.capture(ours, x, rows, values))
    name = f"four scatters of {len(rows)} rows into {x.shape}"
    return Case(name, lambda: module(x, rows, values), {"NumPy, in place": in_place}, tolerance=1e-6)


def cases() -> Iterator[Case]:
    for shape, axis in ((1_000_000,), 0), ((1024, 4096), 1), ((1024, 4096), 0):
        yield running_sum(shape, axis)
    x, w = random(100, 32, 256), random(256, 256) / 32
    peers = {"NumPy": lambda: tanh_rnn_in_numpy(x, w)}
    yield Case("a user's RNN, 100 steps of 32 x 256", fresh(tanh_rnn, x, w), peers, tolerance=1e-4)
    plane = np.meshgrid(*(np.linspace(low, low + 3, 512, dtype="float32") for low in (-2, -1.5)))
    yield Case(
        "Mandelbrot, 512 x 512", fresh(escape_times, *plane), escape_times_in_numba(*plane), tolerance=0
    )
    yield layer("LSTM", 100, 1, 128)
    yield layer("LSTM", 100, 32, 256)
    yield layer("LSTM", 100, 10, 256, "bidirectional")
    yield layer("GRU", 100, 10, 256)
    yield row_updates(random(4096, 1024), np.arange(0, 4000, 20)[:, None], random(200, 1024))
