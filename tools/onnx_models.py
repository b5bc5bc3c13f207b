"""Holds real models against ONNX Runtime. The status is 1 if one differs by more than the tolerance."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import topi

sys.path.insert(0, str(Path(__file__).parents[1]))
from benchmarks.decoder_zoo import DECODERS
from benchmarks.zoo import MODELS, SPEECH, UNTRAINED

KNOWN = MODELS | SPEECH | UNTRAINED | DECODERS
_GREEDY_TOKENS = 64


def error_of_decoder(name, target):
    """Its saved module must carry the whole cache in place. Plain calls and a session follow ONNX Runtime's tokens."""
    decoder, errors = DECODERS[name], []
    with topi.fallback("raise"), tempfile.TemporaryDirectory() as folder:
        topi.compile(topi.onnx.load(decoder.path()), target).save(f"{folder}/saved.topi")
        module = topi.load(f"{folder}/saved.topi")
    session, carried = onnxruntime.InferenceSession(decoder.path()), len(module._body.program.carries)
    agrees = carried == len(decoder.carry)
    # Each conversation is some prompts, and then tokens that ONNX Runtime chooses.
    for batch, prompts, more in ((1, [9], _GREEDY_TOKENS - 1), (2, [4, 3], 2), (1, [200], 2)):
        cache, past, tokens = decoder.cache(batch), 0, None
        peer = decoder.plainly(lambda inputs: session.run(None, inputs), cache)
        steps = decoder.ours(module, cache), decoder.plainly(lambda inputs: module(**inputs), cache)
        for count in [*prompts, *[None] * more]:
            inputs = decoder.prompt(batch, count, past) if count else decoder.inputs(tokens, past)
            theirs = peer(inputs)
            past, tokens = past + (count or 1), theirs[:, -1:].argmax(-1)
            for ours in (step(inputs) for step in steps):
                errors.append(np.abs(ours - theirs).max() / np.abs(theirs).max())
                agrees &= np.array_equal(ours[:, -1:].argmax(-1), tokens)
    verdict = "the same tokens" if agrees else "FAILED: the tokens differ, or a cache is copied"
    print(f"{name:24}{target:8}error {np.max(errors):.1e}, {carried} arrays carried, {verdict}", flush=True)
    return np.max(errors) if agrees else np.inf


def error_of(name, target):
    if name in DECODERS:
        return error_of_decoder(name, target)
    model = KNOWN[name]
    path, start = model.path(), time.perf_counter()
    if model.steadied:
        model.steadied((proto := onnx.load(path)).graph)
        path = proto.SerializeToString()
    with topi.fallback("raise"):
        module = topi.compile(topi.onnx.load(path), target)
    seconds, session, errors = time.perf_counter() - start, onnxruntime.InferenceSession(path), []
    if name in SPEECH:  # A saved module has no variants, so its one program must serve every length.
        with tempfile.TemporaryDirectory() as folder:
            module.save(f"{folder}/saved.topi")
            module = topi.load(f"{folder}/saved.topi")
    for sizes in model.sizes:
        inputs = model.inputs(*sizes)
        theirs = session.run(None, inputs)[0]
        errors.append(np.abs(module(**inputs) - theirs).max() / np.abs(theirs).max())
    print(
        f"{name:24}{target:8}error {max(errors):.1e}, {len(module.report().kernels)} kernels, built in {seconds:.0f} s",
        flush=True,
    )
    return max(errors)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*MODELS, *SPEECH, *DECODERS], help=", ".join(KNOWN))
    parser.add_argument("--target", default="cpu")
    options = parser.parse_args()
    return int(not all([error_of(name, options.target) <= KNOWN[name].tolerance for name in options.names]))  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
