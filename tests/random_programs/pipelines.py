"""Random image pipelines under the generic schedule: stages that read each other through windows."""

import functools
import itertools
import operator
import random

import topi
from genericfunc import Target
from schedules import schedule_auto, te
from tests.schedules.running import check

EDGES = {
    "clamped": lambda i, n: te.minimum(te.maximum(i, 0), n - 1),
    "reflected": lambda i, n: n - 1 - abs(n - 1 - abs(i)),
    "mirrored": lambda i, n: te.if_then_else(i < 0, -1 - i, te.if_then_else(i < n, i, 2 * n - 1 - i)),
    "wrapped": lambda i, n: i % n,
}
SHORTEST = 8  # No window reaches further, so one reflection is enough.


def element(x, edge, at, moved):
    """`x` at indices of which those in the places `moved` may lie outside it."""
    if edge in EDGES:
        return x[[EDGES[edge](i, x.shape[place]) if place in moved else i for place, i in enumerate(at)]]
    inside = [test for place in moved for test in (at[place] >= 0, at[place] < x.shape[place])]
    return te.if_then_else(te.all(*inside), x[at], te.const(0, x.dtype))


def stencil(x, radii, edge, *, is_reduction, is_maximum=False, stride=1):
    """A weighted sum, or the maximum, over `radii[place]` elements to each side along each of those axes."""
    if edge == "padded":
        wide = topi.pad(x, [(radii.get(place, 0),) * 2 for place in range(x.ndim)], mode="reflect")

    def term(at, steps):
        moved = dict(zip(radii, steps, strict=True))
        if edge == "padded":
            value = wide[[i * stride + moved[p] if p in moved else i for p, i in enumerate(at)]]
        else:
            value = element(
                x,
                edge,
                [i * stride + moved[p] - radii[p] if p in moved else i for p, i in enumerate(at)],
                moved,
            )
        return value * ((te.const(0) + sum(steps)) % 3 - 1).astype(x.dtype)

    def point(*at):
        if is_reduction:
            axes = [te.reduce_axis((0, 2 * radius + 1)) for radius in radii.values()]
            return te.max(term(at, axes), axes) if is_maximum else te.sum(term(at, axes), axes, dtype=x.dtype)
        windows = (range(2 * radius + 1) for radius in radii.values())
        terms = (term(at, steps) for steps in itertools.product(*windows))
        return functools.reduce(te.maximum if is_maximum else operator.add, terms)

    return te.compute(
        [(n + stride - 1) // stride if p in radii else n for p, n in enumerate(x.shape)], point, "stencil"
    )


def check_pipeline(seed, spec):
    chance = random.Random(seed)
    lengths = [chance.randint(2 * SHORTEST, 40) for _ in range(chance.choice((1, 2, 2, 2, 3)))]
    lengths[-1] = chance.choice((lengths[-1], 64, 75, 2100 if len(lengths) < 3 else 33))
    sizes = {te.var(f"n{place}"): n for place, n in enumerate(lengths)} if chance.random() < 0.3 else {}
    batch, channels = chance.choice(([], [], [2])), chance.choice(([], [], [1], [2], [3], [3], [4]))
    source = te.placeholder(
        [*batch, *(sizes or lengths), *channels], chance.choice(("float32", "uint8", "int16"))
    )
    values, may_stride = [source], True
    for _ in range(chance.randint(1, 4)):
        x = values[-1]
        places = sorted(chance.sample(range(len(lengths)), chance.randint(1, min(len(lengths), 2))))
        is_reduction, stride = chance.random() < 0.5, 2 if may_stride and chance.random() < 0.1 else 1
        radii = {len(batch) + p: chance.choice((1, 1, 2, 3 if is_reduction else 1)) for p in places}
        edge = chance.choice([*EDGES, "clamped", "zero", "padded"])
        y = stencil(
            x, radii, edge, is_reduction=is_reduction, is_maximum=chance.random() < 0.2, stride=stride
        )
        if stride == 1 and chance.random() < 0.3:
            y = te.compute(y.shape, lambda *at, x=x, y=y: y[at] - x[at], "joined")
        values.append(y)
        may_stride = may_stride and stride == 1
    with Target(spec):
        check(schedule_auto(values[-1]), [source, values[-1]], None, sizes)
