"""Decoders that keep their caches in a session, beside ONNX Runtime with all its optimisations and the same threads."""

import functools
import itertools
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx

import topi
from benchmarks.decoder_zoo import DECODERS, Arrays, Step
from benchmarks.harness import Case, Figure, spelled
from benchmarks.models import session_of

Start = Callable[[Arrays], Step]

_STRETCH = 32
_FIRST_TOKEN = """
import pickle, sys, time
import {package}
carry, inputs = pickle.loads(sys.stdin.buffer.read())
start = time.perf_counter()
{build}.start(carry)(**inputs)
print(time.perf_counter() - start)
"""
_COMPILING = _FIRST_TOKEN.format(package="topi.onnx", build="topi.compile(topi.onnx.load(sys.argv[1]))")
_LOADING = _FIRST_TOKEN.format(package="topi", build="topi.load(sys.argv[1])")


@functools.lru_cache(maxsize=1)
def module_of(name: str) -> topi.Module:
    return topi.compile(topi.onnx.load(DECODERS[name].path()))


@functools.lru_cache(maxsize=1)
def peer_of(name: str, *, rounds: bool):
    """With `rounds`, a 4-bit product first rounds its other operand to 8 bits, which is quicker and less exact."""
    if not rounds:
        return session_of(DECODERS[name].path())
    model = onnx.load(DECODERS[name].path())
    for node in (node for node in model.graph.node if node.op_type == "MatMulNBits"):
        node.attribute.append(onnx.helper.make_attribute("accuracy_level", 4))
    return session_of(model.SerializeToString())


def tokens(name: str, start: Start, context: int) -> Iterator[np.ndarray]:
    """The logits of one token after another. The context runs through a stretch around `context`, again and again."""
    decoder, first = DECODERS[name], context - _STRETCH // 2
    _, *present = module_of(name)(**decoder.prompt(1, first), **decoder.cache(1))
    cache = dict(zip(decoder.carry.values(), present, strict=True))
    feeds = [decoder.prompt(1, 1, past) for past in range(first, first + _STRETCH)]
    while True:
        yield from map(start(cache), feeds)


def prompts(name: str, start: Start, length: int) -> Iterator[np.ndarray]:
    decoder = DECODERS[name]
    inputs = decoder.prompt(1, length)
    return (start(cache)(inputs) for cache in itertools.repeat(decoder.cache(1)))


def beside_onnxruntime(name: str, label: str, work: Callable, size: int, *, rounds: bool = False) -> Case:
    decoder = DECODERS[name]
    ours = work(name, lambda cache: decoder.ours(module_of(name), cache), size)
    theirs = work(
        name,
        lambda cache: decoder.plainly(functools.partial(peer_of(name, rounds=rounds).run, None), cache),
        size,
    )
    return Case(
        f"{name}, {label}{', peer in int8' * rounds}",
        ours.__next__,
        {"ONNX Runtime": theirs.__next__},
        tolerance=None if rounds else decoder.tolerance,
    )


def first_token(name: str, *, is_saved: bool) -> str:
    """Each run is a new process with an empty kernel cache, whose imports are not counted."""
    decoder = DECODERS[name]
    given = pickle.dumps((decoder.carry, decoder.prompt(1, 9)))
    with tempfile.TemporaryDirectory() as folder:
        if is_saved:
            module_of(name).save(path := Path(folder, "saved.topi"))
        command = [sys.executable, "-c", *((_LOADING, path) if is_saved else (_COMPILING, decoder.path()))]
        runs = []
        for run in range(5 if is_saved else 3):
            settings = os.environ | {
                "GENERICFUNC_CACHE_DIR": f"{folder}/{run}",
                "PYTHONDONTWRITEBYTECODE": "",
            }
            runs.append(float(subprocess.check_output(command, input=given, env=settings)))
    return f"{spelled(statistics.median(runs))}, from {spelled(min(runs))} to {spelled(max(runs))}"


def cases() -> Iterator[Case | Figure]:
    yield Figure("first token of smollm2, empty cache", lambda: first_token("smollm2", is_saved=False))
    yield Figure("first token of smollm2, saved module", lambda: first_token("smollm2", is_saved=True))
    for name, rounds in (("smollm2", False), ("smollm2-4-bit", False), ("smollm2-4-bit", True)):
        for context in (128, 1024):
            yield beside_onnxruntime(name, f"a token at {context}", tokens, context, rounds=rounds)
        yield beside_onnxruntime(name, "a prompt of 256", prompts, 256, rounds=rounds)
    yield beside_onnxruntime("whisper-decoder", "a token at 32", tokens, 32)
