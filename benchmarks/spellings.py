"""Reductions as users spell them: products beside the plain one, attention beside PyTorch, and forces beside Numba."""

import importlib.util
from collections.abc import Iterator

import numpy as np

import topi
from benchmarks.harness import Case, Figure
from benchmarks.peers import Run, eager_torch, fresh, random
from schedules import te

SIZE, TOKENS, SOFTENING = 512, 2048, np.float32(0.01)


def up_to_the_diagonal(a, b, c, picks, i, j, _):
    k = te.reduce_axis((0, i + 1))
    return te.sum(a[i, k] * b[k, j], k)


PRODUCTS = {
    "where=k <= i": lambda a, b, c, picks, i, j, k: te.sum(a[i, k] * b[k, j], k, where=k <= i),
    "a range up to i": up_to_the_diagonal,
    "a mask from data": lambda a, b, c, picks, i, j, k: te.sum(a[i, k] * b[k, j], k, where=c[i, k] > 0),
    "init=": lambda a, b, c, picks, i, j, k: te.sum(a[i, k] * b[k, j], k, init=c[i, j]),
    "an invariant factor": lambda a, b, c, picks, i, j, k: te.sum(a[i, k] * b[k, j] * c[i, j], k),
    "three operands": lambda a, b, c, picks, i, j, k: te.sum(a[i, k] * b[k, j] * c[i, k], k),
    "gathered rows": lambda a, b, c, picks, i, j, k: te.sum(a[picks[i], k] * b[k, j], k),
    "gathered columns": lambda a, b, c, picks, i, j, k: te.sum(a[i, k] * b[k, picks[j]], k),
    "gathered terms": lambda a, b, c, picks, i, j, k: te.sum(a[i, picks[k]] * b[k, j], k),
}


def product(element) -> Run:
    def defined(a, b, c, picks):
        k = te.reduce_axis((0, SIZE))
        return te.compute(c.shape, lambda i, j: element(a, b, c, picks, i, j, k))

    square = random(SIZE, SIZE)
    return fresh(defined, square, square + 1, square - 0.1, np.random.default_rng(0).permutation(SIZE))


def causal_attention(q, k, v):
    (heads, n, d), sharing = q.shape, q.shape[0] // k.shape[0]
    e, key = te.reduce_axis((0, d)), te.reduce_axis((0, n))

    def score(h, i, j):
        return te.if_then_else(j <= i, te.sum(q[h, i, e] * k[h // sharing, j, e], e) / d**0.5, -np.inf)

    scores = te.compute((heads, n, n), score)
    top = te.compute((heads, n), lambda h, i: te.max(scores[h, i, key], key))
    powers = te.compute(scores.shape, lambda h, i, j: te.exp(scores[h, i, j] - top[h, i]))
    total = te.compute((heads, n), lambda h, i: te.sum(powers[h, i, key], key))
    return te.compute(
        q.shape, lambda h, i, c: te.sum(powers[h, i, key] * v[h // sharing, key, c], key) / total[h, i]
    )


def fused_attention(torch, *arrays):
    batched = (array[None] for array in arrays)
    return torch.nn.functional.scaled_dot_product_attention(*batched, is_causal=True, enable_gqa=True)[0]


def accelerations(places, masses):
    other = te.reduce_axis((0, places.shape[0]))

    def component(body, axis):
        apart = [places[other, each] - places[body, each] for each in range(3)]
        near = te.rsqrt(sum(step * step for step in apart) + SOFTENING)
        return te.sum(masses[other] * (places[other, axis] - places[body, axis]) * near * near * near, other)

    return te.compute(places.shape, component)


def accelerations_in_numba(places: np.ndarray, masses: np.ndarray) -> dict[str, Run]:
    """On an array for each coordinate, without which it does not vectorise."""
    if not importlib.util.find_spec("numba"):
        return {}
    import numba

    def loops(x, y, z, masses):
        found = np.empty((len(x), 3), np.float32)
        for i in numba.prange(len(x)):
            along_x = along_y = along_z = np.float32(0)
            for j in range(len(x)):
                a, b, c = x[j] - x[i], y[j] - y[i], z[j] - z[i]
                near = np.float32(1) / np.sqrt(a * a + b * b + c * c + SOFTENING)
                pull = masses[j] * near * near * near
                along_x += a * pull
                along_y += b * pull
                along_z += c * pull
            found[i, 0], found[i, 1], found[i, 2] = along_x, along_y, along_z
        return found

    compiled = numba.njit(loops, parallel=True, fastmath=True, error_model="numpy")
    return {"Numba, parallel": lambda: compiled(*places.T.copy(), masses)}


def cases() -> Iterator[Case | Figure]:
    plain = product(lambda a, b, c, picks, i, j, k: te.sum(a[i, k] * b[k, j], k))
    for name, element in PRODUCTS.items():
        yield Case(f"product {SIZE}, {name}", product(element), {"the plain one": plain})

    arrays = random(8, TOKENS, 64), random(2, TOKENS, 64), random(2, TOKENS, 64)[::-1].copy()
    name = f"a user's causal attention, 8 by 2 heads of {TOKENS}"
    yield Case(name, fresh(causal_attention, *arrays), eager_torch(fused_attention, *arrays), tolerance=1e-5)

    def memory() -> str:
        module = topi.compile(topi.capture(topi.operator(causal_attention), *arrays), "cpu")
        return f"{module.report().arena_bytes / 2**20:.1f} MB"

    yield Figure("that attention's scratch memory", memory)

    bodies = random(4096, 3), abs(random(4096))
    yield Case("n-body, 4096", fresh(accelerations, *bodies), accelerations_in_numba(*bodies), tolerance=1e-4)
