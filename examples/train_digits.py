"""Trains a small convolutional network on scikit-learn's digits: ``python examples/train_digits.py [TARGET]``.

The target is ``cpu`` by default; try ``opencl`` or ``cuda``. It needs the extra ``demo``.
"""

import sys

import numpy as np
from sklearn.datasets import load_digits

import topi

HELD_OUT, BATCH, EPOCHS = 397, 50, 12
RATE, MOMENTUM = 0.1, 0.9


def scores(weights, images):
    features = topi.relu(topi.conv2d(images, weights["filters"], weights["shifts"], padding=1))
    pooled = topi.max_pool2d(features, 2)
    return topi.linear(topi.reshape(pooled, (images.shape[0], -1)), weights["matrix"], weights["bias"])


def loss(weights, images, labels):
    return -topi.mean(topi.take_along_axis(topi.log_softmax(scores(weights, images)), labels[:, None]))


@topi.jit
def step(weights, speeds, images, labels):
    value, gradients = topi.value_and_grad(loss)(weights, images, labels)
    speeds = {name: MOMENTUM * speeds[name] + gradients[name] for name in weights}
    return value, {name: weights[name] - RATE * speeds[name] for name in weights}, speeds


def train(target):
    """Gives the share of the held-out images that the trained network reads correctly."""
    rng, digits = np.random.default_rng(0), load_digits()
    images, labels = digits.images[:, None].astype(np.float32) / 16, digits.target
    held_out, seen = np.split(rng.permutation(len(labels)), [HELD_OUT])
    shapes = {"filters": (16, 1, 3, 3), "shifts": (16,), "matrix": (10, 16 * 4 * 4), "bias": (10,)}
    weights = {
        name: topi.asarray(rng.normal(0, 0.1, shape).astype("f"), target) for name, shape in shapes.items()
    }
    speeds = {name: topi.asarray(np.zeros(shape, "f"), target) for name, shape in shapes.items()}
    for epoch in range(EPOCHS):
        for batch in rng.permutation(seen).reshape(-1, BATCH):
            given = topi.asarray(images[batch], target), topi.asarray(labels[batch], target)
            value, weights, speeds = step(weights, speeds, *given)
        print(f"epoch {epoch + 1:2}: loss {float(value):.4f}")
    found = topi.jit(scores)(weights, topi.asarray(images[held_out], target)).numpy()
    return np.mean(found.argmax(1) == labels[held_out])


if __name__ == "__main__":
    print(
        f"{train(sys.argv[1] if sys.argv[1:] else 'cpu'):.1%} of {HELD_OUT} held-out images are read correctly"
    )
