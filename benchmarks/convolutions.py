"""The convolutions of ResNet-50, for one image with channels first, beside eager PyTorch."""

from collections.abc import Iterator

import topi
from benchmarks.harness import Case
from benchmarks.peers import eager_torch, fresh, random

# Channels in and out, the side of the input, the side of the filter, the stride, and how many the network has.
SHAPES = (
    (3, 64, 224, 7, 2, 1),
    *((64, 64, 56, 1, 1, 1), (64, 64, 56, 3, 1, 3), (64, 256, 56, 1, 1, 4), (256, 64, 56, 1, 1, 2)),
    *((256, 128, 56, 1, 1, 1), (128, 128, 56, 3, 2, 1), (256, 512, 56, 1, 2, 1)),
    *((128, 512, 28, 1, 1, 4), (512, 128, 28, 1, 1, 3), (128, 128, 28, 3, 1, 3)),
    *((512, 256, 28, 1, 1, 1), (256, 256, 28, 3, 2, 1), (512, 1024, 28, 1, 2, 1)),
    *((256, 1024, 14, 1, 1, 6), (1024, 256, 14, 1, 1, 5), (256, 256, 14, 3, 1, 5)),
    *((1024, 512, 14, 1, 1, 1), (512, 512, 14, 3, 2, 1), (1024, 2048, 14, 1, 2, 1)),
    *((512, 2048, 7, 1, 1, 3), (2048, 512, 7, 1, 1, 2), (512, 512, 7, 3, 1, 2)),
)


def case(channels, filters, side, size, stride, groups=1):
    options = {"stride": stride, "padding": size // 2, "groups": groups}
    arrays = random(1, channels, side, side), random(filters, channels // groups, size, size)
    return Case(
        f"{size} x {size} / {stride}, {channels} to {filters} at {side}{f', {groups} groups' if groups > 1 else ''}",
        fresh(lambda x, w: topi.conv2d(x, w, **options), *arrays),
        eager_torch(lambda torch, x, w: torch.nn.functional.conv2d(x, w, **options), *arrays),
        tolerance=1e-5,
    )


def cases() -> Iterator[Case]:
    layers = [(case(*shape), count) for *shape, count in SHAPES]
    yield from (layer for layer, _ in layers)
    every = [layer for layer, count in layers for _ in range(count)]
    peers = {name: lambda name=name: [layer.peers[name]() for layer in every] for name in every[0].peers}
    yield Case("all 53 in turn", lambda: [layer.ours() for layer in every], peers)
    yield case(144, 144, 56, 3, 1, groups=144)
    yield case(256, 256, 28, 3, 1, groups=32)
