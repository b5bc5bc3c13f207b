"""Models that speak, beside ONNX Runtime with all its optimisations and the same threads.

The length of the sound comes from data, and quantised Kokoro's differs between implementations. So ratios are by the
sample. ``make models`` checks the results.
"""

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import numpy.typing as npt

import topi
from benchmarks.harness import Figure, medians, rest, spelled
from benchmarks.models import session_of
from benchmarks.zoo import SPEECH

Voice = Callable[[Mapping[str, npt.NDArray[np.generic]]], npt.NDArray[np.float32]]

LENGTHS = {"piper": (16, 100, 300), "kokoro": (10, 30), "kokoro-quantised": (10, 30)}
"""In symbols. Piper takes two for each phoneme."""
NEW_LENGTHS = {"piper": range(61, 142, 4), "kokoro": range(14, 24), "kokoro-quantised": range(14, 24)}


@functools.lru_cache(maxsize=1)
def voices(name: str) -> dict[str, Voice]:
    path = SPEECH[name].path()
    module, session = topi.compile(topi.onnx.load(path)), session_of(path)
    return {"ours": lambda inputs: module(**inputs), "theirs": lambda inputs: session.run(None, inputs)[0]}


def _row(seconds: float, paces: Mapping[str, float]) -> str:
    return f"{spelled(seconds):10}ONNX Runtime {paces['theirs'] / paces['ours']:.2f} x"


def repeated(name: str, length: int) -> str:
    inputs = SPEECH[name].inputs(1, length)
    calls = {who: functools.partial(voice, inputs) for who, voice in voices(name).items()}
    samples, times = {who: call().size for who, call in calls.items()}, medians(calls)
    paces = {who: times[who] / samples[who] for who in calls}
    return f"{_row(times['ours'], paces)}   {samples['ours']:,} samples"


def with_new_lengths(name: str, lengths: Sequence[int]) -> str:
    """Each length is met once, in no order. The first call only warms up."""
    times: dict[str, list[tuple[float, float]]] = {who: [] for who in voices(name)}
    for length in np.random.default_rng(0).permutation(lengths):
        inputs = SPEECH[name].inputs(1, int(length))
        for who, voice in voices(name).items():
            rest()
            start, samples = time.perf_counter(), voice(inputs).size
            times[who].append((seconds := time.perf_counter() - start, seconds / samples))
    paces = {who: statistics.median(pace for _, pace in each[1:]) for who, each in times.items()}
    return _row(statistics.median(seconds for seconds, _ in times["ours"][1:]), paces)


def cases() -> Iterator[Figure]:
    for name, lengths in NEW_LENGTHS.items():
        for length in LENGTHS[name]:
            yield Figure(f"{name}, {length} symbols", functools.partial(repeated, name, length))
        label = f"{name}, a new length from {lengths[0]} to {lengths[-1]}"
        yield Figure(label, functools.partial(with_new_lengths, name, lengths))
