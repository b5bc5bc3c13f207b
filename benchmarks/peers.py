"""One formula, run by each of the peers that is installed."""

import functools
import importlib.util
from collections.abc import Callable

import numpy as np

import topi

Run = Callable[[], object]


def random(*shape: int) -> np.ndarray:
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def fresh(definition: Callable[..., object], *arrays: np.ndarray) -> Run:
    """A call of a new operator, which has seen no other sizes."""
    return functools.partial(topi.operator(definition), *arrays)


def compilers(
    in_jax: Callable[..., object], in_torch: Callable[..., object], *arrays: np.ndarray
) -> dict[str, Run]:
    """Each formula takes its library's module, and then that library's copies of `arrays`."""
    peers: dict[str, Run] = {}
    if importlib.util.find_spec("jax"):
        import jax

        jitted, held = (
            jax.jit(functools.partial(in_jax, jax.numpy)),
            [jax.numpy.asarray(each) for each in arrays],
        )
        peers["jax.jit"] = lambda: jitted(*held).block_until_ready()
    if importlib.util.find_spec("torch"):
        import torch

        torch.compiler.reset()
        compiled, tensors = torch.compile(in_torch, dynamic=False), [torch.tensor(each) for each in arrays]
        peers["torch.compile"] = lambda: compiled(torch, *tensors)
    return peers


def eager_torch(formula: Callable[..., object], *arrays: np.ndarray) -> dict[str, Run]:
    if not importlib.util.find_spec("torch"):
        return {}
    import torch

    tensors = [torch.from_numpy(each) for each in arrays]
    return {"torch": lambda: formula(torch, *tensors)}
