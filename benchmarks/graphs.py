"""Functions of built-in operators under `jit` and as modules."""

import functools
import time
from collections.abc import Iterator

import numpy as np

import topi
from benchmarks.harness import Case, Figure, spelled
from benchmarks.peers import compilers, fresh, random
from schedules import te

HEADS = 8


def by_hand(x, b, r):
    def at(i, j):
        y = x[i, j] + b[j]
        return 0.5 * y * (1 + te.erf(y * 0.5**0.5)) + r[i, j]

    return te.compute(x.shape, at)


def spelling(xp):
    """GELU, softmax, permutation and layer norm in this library."""
    if xp.__name__ == "torch":
        functional = xp.nn.functional
        norm = lambda x, w, b: functional.layer_norm(x, w.shape, w, b)  # noqa: E731
        return functional.gelu, functools.partial(xp.softmax, dim=-1), xp.permute, norm
    if xp is topi:
        return topi.gelu, topi.softmax, topi.permute_dims, lambda x, w, b: topi.layer_norm(x, w.shape, w, b)
    import jax

    gelu = functools.partial(jax.nn.gelu, approximate=False)
    return gelu, jax.nn.softmax, xp.permute_dims, lambda x, w, b: jax.nn.standardize(x) * w + b


def mlp(xp, x, scale, shift, w1, b1, w2, b2):
    gelu, _, _, norm = spelling(xp)
    return x + gelu(norm(x, scale, shift) @ w1 + b1) @ w2 + b2


def transformer(xp, x, scale, shift, wq, wk, wv, wo, *rest):
    _, softmax, permute, norm = spelling(xp)
    batch, length, width = x.shape
    y = norm(x, scale, shift)
    q, k, v = (permute(xp.reshape(y @ w, (batch, length, HEADS, -1)), (0, 2, 1, 3)) for w in (wq, wk, wv))
    mixed = softmax(q @ k.mT * (width // HEADS) ** -0.5) @ v
    return mlp(xp, x + xp.reshape(permute(mixed, (0, 2, 1, 3)), x.shape) @ wo, scale, shift, *rest)


def weights(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) * shape[0] ** -0.5 for shape in shapes]


def block(name, formula, *arrays):
    ours = topi.jit(functools.partial(formula, topi))
    return Case(name, lambda: ours(*arrays), compilers(formula, formula, *arrays), tolerance=1e-4)


def tiny_kernels(count):
    @topi.operator
    def step(x):
        return te.compute(x.shape, lambda i: x[i] + 1)

    step.register_schedule("cpu", te.create_schedule)  # An operator with a schedule of its own does not fuse.
    x = random(8)
    module = topi.compile(topi.capture(lambda x: functools.reduce(lambda y, _: step(y), range(count), x), x))
    assert len(module.report().kernels) == count
    return Case(f"a module of {count} tiny kernels, for each", lambda: module(x), calls=count)


def arena(name, function, *arrays):
    report = topi.compile(topi.capture(function, *arrays)).report()
    return Figure(
        f"arena: {name}",
        f"{report.arena_bytes:,} bytes, {report.arena_bytes / report.live_bytes:.3f} of the peak",
    )


def u_net(x):
    skips = []
    for width in (16, 32, 64, 128):
        skips.append(x := topi.relu(topi.conv2d(x, random(width, x.shape[1], 3, 3), padding=1)))
        x = topi.max_pool2d(x, 2)
    for skip in reversed(skips):
        x = topi.concat([topi.interpolate(x, scale_factor=2), skip], 1)
        x = topi.relu(topi.conv2d(x, random(skip.shape[1], x.shape[1], 3, 3), padding=1))
    return x


def compiling(nodes):
    """Of residual blocks that are alike, so that the time is the passes' and the planning's."""

    def deep(x, w, b):
        for _ in range(nodes // 5):
            x = topi.softmax(topi.tanh(x @ w + b)) + x
        return x

    graph, times = topi.capture(deep, random(8, 16), random(16, 16), random(16)), []
    for _ in range(3):
        start = time.perf_counter()
        topi.compile(graph).report()
        times.append(time.perf_counter() - start)
    return sorted(times)[1]


def cases() -> Iterator[Case | Figure]:
    arrays = random(1024, 1024), random(1024), random(1024, 1024) + 1
    fused = topi.jit(lambda x, b, r: topi.gelu(x + b) + r)
    yield Case(
        "gelu(x + b) + r under jit",
        lambda: fused(*arrays),
        {"by hand": fresh(by_hand, *arrays)},
        tolerance=1e-6,
    )
    norm, feed = (random(512), random(512) + 1), weights((512, 2048), (2048,), (2048, 512), (512,))
    attention = weights(*[(512, 512)] * 4)
    yield block("MLP block, 256 x 512 x 2048", mlp, random(256, 512), *norm, *feed)
    layer = random(2, 128, 512), *norm, *attention, *feed
    yield block("transformer block, 2 x 128 x 512", transformer, *layer)
    yield tiny_kernels(100)
    yield arena("transformer block", functools.partial(transformer, topi), *layer)
    yield arena("U-Net", u_net, random(1, 3, 96, 96))
    few, many = compiling(1000), compiling(10_000)
    yield Figure("passes and planning, 10,000 nodes", f"{spelled(many)}, {many / few:.1f} x that of 1,000")
