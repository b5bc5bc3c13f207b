"""Decoders from Hugging Face, each exported once with its cache into ``out/models``, and conversations with them."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path

import attrs
import numpy as np

from benchmarks.zoo import made_once

Arrays = dict[str, np.ndarray]
Step = Callable[[Arrays], np.ndarray]
"""From the inputs that are not carried to the logits. It keeps the cache."""


@attrs.frozen
class Decoder:
    repository: str
    layers: int
    heads: int
    """Of its keys and values, each with 64 features."""
    hears: bool = False
    """Whether it is Whisper's, which attends to the encoder's states too."""
    is_quantised: bool = False
    """Whether ONNX Runtime's quantiser has made its products' weights 4-bit, in blocks of 32."""
    dynamo: bool = False
    tolerance: float = 1e-4

    @property
    def carry(self) -> dict[str, str]:
        names = (f"{layer}.{part}" for layer in range(self.layers) for part in ("key", "value"))
        return {f"present.{name}": f"past.{name}" for name in names}

    def cache(self, batch: int, length: int = 0) -> Arrays:
        return {name: np.zeros((batch, self.heads, length, 64), np.float32) for name in self.carry.values()}

    def prompt(self, batch: int, length: int, past: int = 0) -> Arrays:
        return self.inputs(np.random.default_rng(past).integers(1000, 20000, (batch, length)), past)

    def inputs(self, tokens: np.ndarray, past: int) -> Arrays:
        """Those that are not carried, for a batch of tokens that follow `past` others."""
        batch, count = tokens.shape
        if self.hears:
            return {"input_ids": tokens, "encoder_hidden_states": _sound(batch)}
        places, mask = np.arange(past, past + count), np.ones((batch, past + count), np.int64)
        return {"input_ids": tokens, "attention_mask": mask, "position_ids": places[None].repeat(batch, 0)}

    def ours(self, module, cache: Arrays) -> Step:
        session = module.start(self.carry, **cache)
        return lambda inputs: session(**inputs)

    def plainly(self, run: Callable[[Arrays], list[np.ndarray]], cache: Arrays) -> Step:
        """Hands each call's cache to the next."""
        held = dict(cache)

        def step(inputs: Arrays) -> np.ndarray:
            logits, *present = run(inputs | held)
            held.update(zip(self.carry.values(), present, strict=True))
            return logits

        return step

    def path(self) -> Path:
        name = f"{self.repository}--decoder{'--dynamo' * self.dynamo}{'--4-bit' * self.is_quantised}"
        return made_once(name, self._quantise if self.is_quantised else self._export)

    def _quantise(self, path: Path) -> None:
        import onnx
        from onnxruntime.quantization import matmul_nbits_quantizer as tool

        logging.getLogger().setLevel(logging.WARNING)  # Importing it has made every library talkative.
        plain = onnx.load(attrs.evolve(self, is_quantised=False).path())
        quantiser = tool.MatMulNBitsQuantizer(plain, block_size=32, is_symmetric=True)
        quantiser.process()
        quantiser.model.save_model_to_file(str(path))

    def _export(self, path: Path) -> None:
        import torch
        import transformers

        kind = transformers.AutoModelForSpeechSeq2Seq if self.hears else transformers.AutoModelForCausalLM
        network, hears = kind.from_pretrained(self.repository, dtype=torch.float32), self.hears
        given, past = self.inputs(np.ones((2, 3), np.int64), 5), self.cache(2, 5)

        class WithCache(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.head = network.get_decoder(), network.get_output_embeddings()

            def forward(self, arrays):
                own, held = transformers.DynamicCache(), arrays[len(given) :]
                for layer, (keys, values) in enumerate(zip(held[::2], held[1::2], strict=True)):
                    own.update(keys, values, layer)
                cache = transformers.EncoderDecoderCache(own, transformers.DynamicCache()) if hears else own
                states = self.body(
                    **dict(zip(given, arrays, strict=False)), past_key_values=cache, use_cache=True
                )
                return self.head(states[0]), *(part for at in own.layers for part in (at.keys, at.values))

        lengths = {"input_ids": {1: "new"}, "position_ids": {1: "new"}, "attention_mask": {1: "total"}}
        axes = {name: {0: "batch"} | lengths.get(name, {}) for name in given}
        axes |= {name: {0: "batch", 2: "past"} for name in past}
        how = (
            {"dynamic_shapes": (list(axes.values()),)}
            if self.dynamo
            else {"dynamic_axes": axes, "opset_version": 17}
        )
        names = {"input_names": list(axes), "output_names": ["logits", *self.carry]}
        examples = [torch.tensor(each) for each in (given | past).values()]
        with torch.no_grad():
            torch.onnx.export(WithCache().eval(), (examples,), str(path), dynamo=self.dynamo, **names, **how)


@functools.cache
def _sound(batch: int) -> np.ndarray:
    return np.random.default_rng(1).standard_normal((batch, 1500, 384), np.float32)


_SMOL = Decoder("HuggingFaceTB/SmolLM2-135M-Instruct", layers=30, heads=3)
_WHISPER = Decoder("openai/whisper-tiny", layers=4, heads=6, hears=True)
DECODERS = {
    "smollm2": _SMOL,
    "smollm2-4-bit": attrs.evolve(_SMOL, is_quantised=True),
    "whisper-decoder": _WHISPER,
    "whisper-decoder-dynamo": attrs.evolve(_WHISPER, dynamo=True),
}
