"""A user's own elementwise and stencil operators, beside the compilers."""

import functools
from collections.abc import Iterator

import targets
import topi
from benchmarks.harness import Case
from benchmarks.peers import compilers, random
from schedules import te


def gelu(xp, v):
    return 0.5 * v * (1 + xp.tanh(0.7978845608028654 * (v + 0.044715 * v * v * v)))


@topi.operator
def bias_gelu_residual(x, b, r):
    return te.compute(x.shape, lambda i, j: gelu(te, x[i, j] + b[j]) + r[i, j])


def clamped(tensor, *indices):
    return tensor[[te.maximum(te.minimum(i, n - 1), 0) for i, n in zip(indices, tensor.shape, strict=True)]]


@topi.operator
def heat(u):
    def step(i, j):
        around = clamped(u, i - 1, j) + clamped(u, i + 1, j) + clamped(u, i, j - 1) + clamped(u, i, j + 1)
        return u[i, j] + 0.1 * (around - 4 * u[i, j])

    return te.compute(u.shape, step)


def heat_of_padded(u, p):
    return u + 0.1 * (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u)


@topi.operator
def swiglu(a, b):
    return te.compute(a.shape, lambda *at: a[at] / (1 + te.exp(-a[at])) * b[at])


@topi.operator
def softplus_of_scaled(x, scale):
    return te.compute(x.shape, lambda n, i, j: te.log1p(te.exp(x[n, i, j] * scale[i])))


@topi.operator
def box_blur(x):
    _, h, w = x.shape

    def padded(n, i, j):
        return te.if_then_else(te.all(i >= 0, i < h, j >= 0, j < w), x[n, i, j], 0)

    return te.compute(
        x.shape, lambda n, i, j: sum(padded(n, i + a, j + b) for a in (-1, 0, 1) for b in (-1, 0, 1)) / 9
    )


def blur_of_padded(x, p):
    return sum(p[:, a : a + x.shape[1], b : b + x.shape[2]] for a in range(3) for b in range(3)) / 9


def case(name, operator, in_jax, in_torch, *arrays):
    return Case(
        name,
        functools.partial(operator, *arrays),
        compilers(in_jax, in_torch or in_jax, *arrays),
        tolerance=1e-5,
    )


def attached_to_fused_tiles():
    """Each tile of the fused loop must compute its own 256 elements of the producer, and not whole rows."""
    x = te.placeholder((1000, 1003), name="x")
    inner = te.compute(x.shape, lambda i, j: te.exp(x[i, j]))
    out = te.compute(x.shape, lambda i, j: inner[i, j] + 1)
    runs = []
    for is_attached in (True, False):
        s = te.create_schedule(out)
        tiles, points = s[out].split(s[out].fuse(*out.op.axis), 256)
        s[out].parallel(tiles), s[out].vectorize(points), s[inner].vectorize(inner.op.axis[1])
        s[inner].compute_at(s[out], tiles) if is_attached else s[inner].compute_inline()
        runs.append(
            functools.partial(targets.build(s, [x, out], "cpu"), random(1000, 1003), random(1000, 1003))
        )
    return Case("fuse, split, compute_at, 1000 x 1003", runs[0], {"inlined": runs[1]})


def cases() -> Iterator[Case]:
    yield case(
        "gelu(x + b) + r, 1024 x 1024",
        bias_gelu_residual,
        lambda xp, x, b, r: gelu(xp, x + b) + r,
        lambda torch, x, b, r: torch.nn.functional.gelu(x + b, approximate="tanh") + r,
        *(random(1024, 1024), random(1024), random(1024, 1024)),
    )
    yield case(
        "heat step, 2048 x 2048",
        heat,
        lambda xp, u: heat_of_padded(u, xp.pad(u, 1, "edge")),
        lambda torch, u: heat_of_padded(u, torch.nn.functional.pad(u[None], (1, 1, 1, 1), "replicate")[0]),
        random(2048, 2048),
    )
    pair = random(1, 1021, 1027), random(1, 1021, 1027)
    yield case("swiglu, 1 x 1021 x 1027", swiglu, lambda xp, a, b: a / (1 + xp.exp(-a)) * b, None, *pair)
    yield case(
        "softplus of scaled rows, 1 x 4096 x 127",
        softplus_of_scaled,
        lambda xp, x, scale: xp.log1p(xp.exp(x * scale[:, None])),
        None,
        *(random(1, 4096, 127), random(4096)),
    )
    yield case(
        "3 x 3 blur, zero padded, 1 x 1079 x 1917",
        box_blur,
        lambda xp, x: blur_of_padded(x, xp.pad(x, ((0, 0), (1, 1), (1, 1)))),
        lambda torch, x: blur_of_padded(x, torch.nn.functional.pad(x, (1, 1, 1, 1))),
        random(1, 1079, 1917),
    )
    yield attached_to_fused_tiles()
