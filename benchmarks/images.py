"""A user's own image operators beside OpenCV, and stencils beside a hand schedule and the compilers."""

import functools
import importlib.util
import itertools
from collections.abc import Iterator

import numpy as np

import targets
import topi
from benchmarks.harness import Case
from benchmarks.peers import compilers, eager_torch, fresh, random
from schedules import te

HEIGHT, WIDTH = 1080, 1920
AROUND = list(itertools.product((-1, 0, 1), repeat=2))
TURN = np.float32([[0.97, 0.17, -60], [-0.17, 0.97, 120]])  # From a pixel's (x, y, 1) to its source.


def at(image, *indices):
    """With the edges repeated."""
    sizes = zip(indices, image.shape, strict=True)
    return image[[te.minimum(te.maximum(index, 0), size - 1) for index, size in sizes]]


def byte(value):
    return te.minimum(te.maximum(te.round(value), 0), 255).astype("uint8")


def in_order(a, b, c):
    low, high = te.minimum(a, b), te.maximum(a, b)
    return te.minimum(low, c), te.maximum(low, te.minimum(high, c)), te.maximum(high, c)


def median(image):
    def pixel(y, x, c):
        rows = [in_order(*(at(image, y + i, x + j, c) for j in (-1, 0, 1))) for i in (-1, 0, 1)]
        lows, middles, highs = (in_order(*column) for column in zip(*rows, strict=True))
        return in_order(lows[2], middles[1], highs[0])[1]

    return te.compute(image.shape, pixel)


def blur(image, weights):
    tap, radius = te.reduce_axis((0, weights.shape[0])), weights.shape[0] // 2
    down = te.compute(
        image.shape, lambda y, x, c: te.sum(at(image, y + tap - radius, x, c) * weights[tap], tap)
    )
    both = te.compute(
        image.shape, lambda y, x, c: te.sum(at(down, y, x + tap - radius, c) * weights[tap], tap)
    )
    return te.compute(image.shape, lambda *point: byte(both[point]))


def warp(image, matrix):
    def pixel(y, x, c):
        u, v = (matrix[row, 0] * x + (matrix[row, 1] * y + matrix[row, 2]) for row in (0, 1))
        left, top = te.floor(u).astype("int32"), te.floor(v).astype("int32")

        def mixed(a, b, position):
            return te.fma(b - a, position - te.floor(position), a)

        rows = ([at(image, top + i, left + j, c).astype("float32") for j in (0, 1)] for i in (0, 1))
        return byte(mixed(*(mixed(*row, u) for row in rows), v))

    return te.compute(image.shape, pixel)


def beside_opencv() -> Iterator[Case]:
    image = np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH, 3), "uint8")
    weights, peers = np.float32([1, 6, 15, 20, 15, 6, 1]) / 64, {}
    if importlib.util.find_spec("cv2"):
        import cv2

        edge, inverse = cv2.BORDER_REPLICATE, cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        peers = {
            median: lambda: cv2.medianBlur(image, 3),
            blur: lambda: cv2.sepFilter2D(image, -1, weights, weights, borderType=edge),
            warp: lambda: cv2.warpAffine(image, TURN, (WIDTH, HEIGHT), flags=inverse, borderMode=edge),
        }
    for name, definition, *others in (
        ("3 x 3 median", median),
        ("7-tap separable blur", blur, weights),
        ("bilinear warp", warp, TURN),
    ):
        beside = {"OpenCV": peers[definition]} if peers else {}
        yield Case(f"{name}, 1080p RGB bytes", fresh(definition, image, *others), beside)


def box_blurs(image, count=6):
    stages = [image]
    for _ in range(count):
        stages.append(
            te.compute(
                image.shape, lambda y, x: sum(at(stages[-1], y + i, x + j) for i, j in AROUND) * (1 / 9)
            )
        )
    return stages[1:]


def in_overlapped_tiles(array, rows, columns):
    image = te.placeholder(array.shape, name="image")
    *earlier, last = box_blurs(image)
    s = te.create_schedule(last)
    down, across, _, inner = s[last].tile(*last.op.axis, rows, columns)
    s[last].parallel(tiles := s[last].fuse(down, across))
    s[last].vectorize(inner)
    for stage in earlier:
        s[stage].compute_at(s[last], tiles)
        s[stage].vectorize(stage.op.axis[1])
    return functools.partial(
        targets.build(s, [image, last], "cpu"), array, topi.empty(array.shape, dtype="float32")
    )


def diffusion(u):
    def step(*point):
        moves = [
            [index + way * (axis == moved) for axis, index in enumerate(point)]
            for moved in range(3)
            for way in (-1, 1)
        ]
        return 0.4 * u[point] + 0.1 * sum(at(u, *move) for move in moves)

    return te.compute(u.shape, step)


def diffusion_of_padded(u, p):
    inner = [slice(1, -1)] * 3
    parts = (
        p[(*inner[:axis], side, *inner[axis + 1 :])]
        for axis in range(3)
        for side in (slice(-2), slice(2, None))
    )
    return 0.4 * u + 0.1 * sum(parts)


def cases() -> Iterator[Case]:
    yield from beside_opencv()
    plane = random(2048, 2048)
    by_hand = {
        f"{tile[0]} x {tile[1]} tiles": in_overlapped_tiles(plane, *tile) for tile in ((64, 512), (32, 1024))
    }
    yield Case("six 3 x 3 blurs, 2048 x 2048", fresh(lambda image: box_blurs(image)[-1], plane), by_hand)
    for volume in (random(192, 192, 192), random(127, 131, 137)):
        peers = compilers(
            lambda xp, u: diffusion_of_padded(u, xp.pad(u, 1, "edge")),
            lambda torch, u: diffusion_of_padded(
                u, torch.nn.functional.pad(u[None], (1,) * 6, "replicate")[0]
            ),
            volume,
        )
        sizes = " x ".join(map(str, volume.shape))
        yield Case(f"7-point stencil, {sizes}", fresh(diffusion, volume), peers, tolerance=1e-5)
    for name, ours, theirs in (
        ("clip", lambda x: topi.clip(x, -1, 1), lambda torch, x: x.clamp(-1, 1)),
        ("concatenation", lambda x: topi.concat([x, x]), lambda torch, x: torch.cat([x, x])),
    ):
        yield Case(
            f"{name}, 2048 x 2048", functools.partial(ours, plane), eager_torch(theirs, plane), tolerance=0
        )
