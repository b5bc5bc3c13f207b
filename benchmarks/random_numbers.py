"""Random numbers, beside NumPy's default generator, JAX's and PyTorch's. Each has its own stream."""

import importlib.util
from collections.abc import Callable, Iterator

import numpy as np

import topi
from benchmarks.harness import Case
from benchmarks.peers import Run, eager_torch, fresh, random

SHAPE = (1024, 1024)
KEY, GENERATOR = topi.random.key(0), np.random.default_rng(0)


def in_jax(name: str, *args: object) -> dict[str, Run]:
    if not importlib.util.find_spec("jax"):
        return {}
    import jax

    jitted, key = jax.jit(lambda key: getattr(jax.random, name)(key, *args)), jax.random.key(0)
    return {"jax.jit": lambda: jitted(key).block_until_ready()}


def draw(name: str, in_numpy: Callable[[], object], *args: object) -> Case:
    ours = fresh(getattr(topi.random, name).fdefault, KEY, *args)
    return Case(f"{name}, 1024 x 1024", ours, {"NumPy": in_numpy, **in_jax(name, *args)})


def token(logits: np.ndarray) -> Case:
    def in_numpy() -> object:
        weights = np.exp(logits - logits.max())
        return GENERATOR.choice(len(logits), p=weights / weights.sum())

    ours, peers = fresh(topi.random.categorical.fdefault, KEY, logits), in_jax("categorical", logits)
    return Case(f"categorical, one of {len(logits):,}", ours, {"NumPy": in_numpy, **peers})


def cases() -> Iterator[Case]:
    yield draw("uniform", lambda: GENERATOR.random(SHAPE, np.float32), SHAPE)
    yield draw("normal", lambda: GENERATOR.standard_normal(SHAPE, np.float32), SHAPE)
    yield draw("randint", lambda: GENERATOR.integers(0, 1000, SHAPE, np.int32), SHAPE, 0, 1000)
    yield token(random(49_152))
    x = random(*SHAPE)
    peers = eager_torch(lambda torch, x: torch.nn.functional.dropout(x, 0.1), x)
    yield Case("dropout, 1024 x 1024", lambda: topi.dropout(x, 0.1, key=KEY), peers)
