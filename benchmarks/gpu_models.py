"""Whole models on a CUDA card, beside PyTorch. Their weights are random, so that nothing need be downloaded."""

import functools
from collections.abc import Iterator

import targets
import topi
from benchmarks.gpu import CALLS, obstacle, queued, torch_on_the_card
from benchmarks.harness import Case, Figure
from benchmarks.zoo import UNTRAINED


def cases() -> Iterator[Case | Figure]:
    """Ours comes from the ONNX file, and PyTorch's from the same weights. Inputs and outputs stay on the card."""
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
