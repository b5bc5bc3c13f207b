"""Layers and small networks of every kind of convolution, exported from PyTorch and compiled with their weights.

The peers are ONNX Runtime and eager PyTorch. Inputs and outputs have their channels first.
"""

import importlib.util
import io
import warnings
from collections.abc import Iterator

import topi
from benchmarks.harness import Case, Figure
from benchmarks.peers import random


def networks():
    """By name, a model and the shape of its input."""
    import torch
    from torch import nn

    class Parallel(nn.ModuleList):
        def __init__(self, join, *branches):
            super().__init__(branches)
            self.join = join

        def forward(self, x):
            return self.join(*(branch(x) for branch in self))

    def unit(channels, filters, size=1, stride=1, groups=1):
        convolution = nn.Conv2d(channels, filters, size, stride, size // 2, groups=groups, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(filters), nn.SiLU())

    def mobile(channels, filters, size, stride):
        wide = 6 * channels
        gate = nn.AdaptiveAvgPool2d(1), nn.Conv2d(wide, channels, 1), nn.SiLU(), nn.Conv2d(channels, wide, 1)
        excite = Parallel(torch.mul, nn.Identity(), nn.Sequential(*gate, nn.Sigmoid()))
        layers = (
            unit(channels, wide),
            unit(wide, wide, size, stride, wide),
            excite,
            nn.Conv2d(wide, filters, 1),
        )
        return nn.Sequential(*layers)

    stages = (16, 24, 3, 2), (24, 24, 3, 1), (24, 40, 5, 2), (40, 40, 5, 1), (40, 80, 3, 2)
    branches = unit(96, 32), nn.Sequential(unit(96, 48), unit(48, 64, 3)), nn.MaxPool2d(3, 1, 1)
    return {
        "3 x 3, 64 channels at 56": (nn.Conv2d(64, 64, 3, padding=1), (1, 64, 56, 56)),
        "3 x 3 and Hardswish, 6 to 48 channels": (
            nn.Sequential(nn.Conv2d(6, 48, 3), nn.Hardswish()),
            (4, 6, 120, 120),
        ),
        "5 x 3, dilated": (nn.Conv2d(24, 48, (5, 3), dilation=2), (2, 24, 90, 70)),
        "3 x 3 x 3, 32 channels": (nn.Conv3d(32, 32, 3, padding=1), (1, 32, 20, 36, 36)),
        "transposed 3 x 3 / 2": (nn.ConvTranspose2d(64, 32, 3, 2, 1, 1), (2, 64, 60, 60)),
        "transposed 3 x 3 x 3 / 2": (nn.ConvTranspose3d(24, 24, 3, 2, 1), (1, 24, 12, 24, 24)),
        "mean of 3 x 3 x 3 / 2": (nn.AvgPool3d(3, 2, 1), (2, 24, 30, 40, 50)),
        "three branches, concatenated": (
            Parallel(lambda *parts: torch.cat(parts, 1), *branches),
            (2, 96, 80, 80),
        ),
        "mobile, with squeeze-and-excite": (
            nn.Sequential(unit(3, 16, 3, 2), *(mobile(*stage) for stage in stages)),
            (2, 3, 224, 224),
        ),
    }


def case(name, model, shape) -> Case:
    import torch

    from benchmarks.models import session_of

    x, file = random(*shape), io.BytesIO()
    model, tensor = model.eval().requires_grad_(False), torch.from_numpy(x)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (tensor,), file, input_names=["x"], dynamo=False)
    module, session = topi.compile(topi.onnx.load(file.getvalue())), session_of(file.getvalue())
    peers = {"ONNX Runtime": lambda: session.run(None, {"x": x})[0], "torch": lambda: model(tensor)}
    return Case(name, lambda: module(x), peers, tolerance=1e-4)


def cases() -> Iterator[Case | Figure]:
    if not all(map(importlib.util.find_spec, ("torch", "onnxruntime"))):
        yield Figure("layers", "skipped: they need the extra 'models'")
        return
    for name, (model, shape) in networks().items():
        yield case(name, model, shape)
