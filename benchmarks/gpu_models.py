"""Whole models on a CUDA card, beside PyTorch. Their weights are random, so that nothing need be downloaded."""

import functools
from collections.abc import Iterator, Mapping

import numpy as np

import targets
import topi
from benchmarks.gpu import CALLS, obstacle, queued, torch_on_the_card
from benchmarks.harness import Case, Figure
from benchmarks.zoo import UNTRAINED

BATCH = 8


def streamed(name: str, module: topi.Module, inputs: Mapping[str, np.ndarray]) -> Case:
    """From host arrays to host arrays. With no copies at all, it shows how much of their time `map` hides."""
    import cupy

    batches = [inputs] * CALLS
    on_the_card = {key: cupy.asarray(array) for key, array in inputs.items()}
    peers = {
        "a loop of calls": lambda: [module(**batch) for batch in batches],
        "no copies": queued(functools.partial(module, **on_the_card)),
    }
    if not all(map(np.array_equal, module.map(batches), peers["a loop of calls"]())):
        raise SystemExit(f"{name}: the results of map differ from those of calls.")
    return Case(f"{name}, map over batches of {BATCH}", lambda: list(module.map(batches)), peers, CALLS)


def cases() -> Iterator[Case | Figure]:
    """Ours comes from the ONNX file, and PyTorch's from the same weights. Their inputs and outputs stay on the card."""
    if problem := obstacle():
        yield Figure("not run", problem)
        return
    import cupy

    yield Figure("card", targets.facts("cuda").model)
    for name, model in UNTRAINED.items():
        module = topi.compile(topi.onnx.load(model.path()), "cuda")
        inputs = {key: cupy.asarray(array) for key, array in model.inputs(1).items()}
        peers = {}
        if torch := torch_on_the_card():
            eager = model.network().eval().requires_grad_(False).cuda()
            tensors = {key: torch.from_dlpack(array) for key, array in inputs.items()}
            # In this mode it replays a CUDA graph, as a module of ours does.
            compiled = torch.compile(eager, mode="reduce-overhead")
            for label, network in (("torch", eager), ("torch.compile", compiled)):
                peers[label] = queued(functools.partial(network, **tensors))
        yield Case(name, queued(functools.partial(module, **inputs)), peers, CALLS)
        yield streamed(name, module, model.inputs(BATCH))
