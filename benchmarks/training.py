"""A training step of an MLP: the loss, its gradients and the update of the weights."""

import importlib.util
import itertools
import tracemalloc
from collections.abc import Iterator

import numpy as np

import topi
from benchmarks.harness import Case, Figure
from benchmarks.peers import random

RATE = 0.01


def loss(layers, x, labels):
    for weight, bias in layers[:-1]:
        x = topi.relu(topi.linear(x, weight, bias))
    return -topi.mean(topi.take_along_axis(topi.log_softmax(topi.linear(x, *layers[-1])), labels[:, None]))


def step(layers, x, labels):
    value, gradients = topi.value_and_grad(loss)(layers, x, labels)
    pairs = zip(layers, gradients, strict=True)
    return value, [(w - RATE * of_w, b - RATE * of_b) for (w, b), (of_w, of_b) in pairs]


def ours(layers, x, labels):
    compiled = topi.jit(step)

    def run():
        nonlocal layers
        value, layers = compiled(layers, x, labels)
        return value

    return run


def in_torch(layers, x, labels):
    import torch

    functional, x, labels = torch.nn.functional, torch.tensor(x), torch.tensor(labels)
    layers = [[torch.tensor(each, requires_grad=True) for each in layer] for layer in layers]
    optimiser = torch.optim.SGD(itertools.chain(*layers), RATE)

    def run():
        y = x
        for weight, bias in layers[:-1]:
            y = functional.relu(functional.linear(y, weight, bias))
        value = functional.cross_entropy(functional.linear(y, *layers[-1]), labels)
        optimiser.zero_grad()
        value.backward()
        optimiser.step()
        return value.detach()

    return run


def problem(batch, widths):
    layers = [(random(n, m) * m**-0.5, np.zeros(n, np.float32)) for m, n in itertools.pairwise(widths)]
    return layers, random(batch, widths[0]), np.arange(batch) % widths[-1]


def growth(run, steps):
    """Of the memory that Python and NumPy hold, in bytes, once the loop has settled."""
    tracemalloc.start()
    try:
        held = []
        for _ in range(2):
            for _ in range(steps):
                run()
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    return held[1] - held[0]


def cases() -> Iterator[Case | Figure]:
    for batch, widths in ((32, (64, 128, 10)), (128, (784, 512, 256, 10)), (512, (1024, 1024, 1024, 10))):
        given = problem(batch, widths)
        peers = {"torch": in_torch(*given)} if importlib.util.find_spec("torch") else {}
        name = f"MLP step, {batch} x {'-'.join(map(str, widths))}"
        yield Case(name, ours(*given), peers, tolerance=1e-4)
    grown = growth(ours(*problem(128, (784, 512, 256, 10))), 200)
    yield Figure("memory gained over 200 steps", f"{grown:,} bytes")
