"""Models from Hugging Face, or their likes with random weights, each exported once into ``out/models``."""

import contextlib
import io
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import attrs
import numpy as np
import onnx

FOLDER = Path(__file__).parents[1] / "out" / "models"


def made_once(name: str, write: Callable[[Path], None]) -> Path:
    """The model of this name in `FOLDER`, which `write` makes if it is not there yet."""
    path = FOLDER / name.replace("/", "--") / "model.onnx"
    if not path.exists():
        part = path.parent.with_suffix(".part")
        part.mkdir(parents=True, exist_ok=True)
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            write(part / path.name)
        part.rename(path.parent)
    return path


@attrs.frozen
class Model:
    repository: str
    inputs: Callable[..., dict[str, np.ndarray]]
    """From a batch size, and perhaps a length."""
    file: str = ""
    """Its ONNX file in the repository; else it is exported."""
    kind: str = "AutoModel"
    dynamo: bool = False
    """Which of PyTorch's exporters."""
    part: str = ""
    tolerance: float = 1e-4
    """Of the largest difference from ONNX Runtime, relative to the largest element."""
    config: dict[str, object] | None = None
    """If given, the settings of a network with random weights, which needs no download."""
    sizes: Sequence[tuple[int, ...]] = ((1,), (2,))
    """The arguments of `inputs` with which it is checked."""
    steadied: Callable[[onnx.GraphProto], None] | None = None
    """For the check, it takes out of the graph what turns a rounding error into another result."""

    def network(self, attention: str | None = None):
        """As a module of PyTorch's, by default with its fastest attention."""
        import torch
        import transformers

        kind = getattr(transformers, self.kind)
        if self.config is None:
            return kind.from_pretrained(self.repository, attn_implementation=attention)
        torch.manual_seed(0)
        return kind.from_config(
            transformers.AutoConfig.for_model(**self.config), attn_implementation=attention
        )

    def path(self) -> Path:
        if self.file:
            from huggingface_hub import hf_hub_download

            return Path(hf_hub_download(self.repository, self.file))
        return made_once(f"{self.repository}{'--dynamo' if self.dynamo else ''}", self._export)

    def _export(self, path: Path) -> None:
        import torch

        inputs = {name: torch.from_numpy(each) for name, each in self.inputs(2).items()}
        model = self.network("eager")
        model.config.use_cache = False
        inner = getattr(model, self.part) if self.part else model

        class First(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.inner = inner

            def forward(self, arrays):
                return self.inner(**dict(zip(inputs, arrays, strict=True)))[0]

        axes = {
            name: {0: "batch"} if each.is_floating_point() else {0: "batch", 1: "length"}
            for name, each in inputs.items()
        }
        dynamic = (
            {"dynamic_shapes": (list(axes.values()),)}
            if self.dynamo
            else {"dynamic_axes": axes, "opset_version": 17}
        )
        arguments = (list(inputs.values()),)
        torch.onnx.export(
            First().eval(), arguments, str(path), input_names=list(inputs), dynamo=self.dynamo, **dynamic
        )


def _floats(name: str, *shape: int) -> Callable[..., dict[str, np.ndarray]]:
    return lambda batch=1: {name: np.random.default_rng(0).standard_normal((batch, *shape), np.float32)}


def _tokens(*others: str) -> Callable[..., dict[str, np.ndarray]]:
    def inputs(batch: int = 1, length: int = 128) -> dict[str, np.ndarray]:
        ids = np.random.default_rng(0).integers(1000, 20000, (batch, length))
        mask = np.ones_like(ids)
        mask[1:, length * 3 // 4 :] = 0
        return {"input_ids": ids, "attention_mask": mask, **{name: np.zeros_like(ids) for name in others}}

    return inputs


def _phonemes(batch: int = 1, length: int = 100) -> dict[str, np.ndarray]:
    """Piper's scales of noise are 0, so that its result follows from its input."""
    ids = np.random.default_rng(0).integers(1, 100, (batch, length))
    ids[:, 1::2] = 0  # The gaps between symbols.
    return {"input": ids, "input_lengths": length - np.arange(batch), "scales": np.float32([0, 1, 0])}


def _styled_phonemes(batch: int = 1, length: int = 30) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    style = rng.standard_normal((1, 256), np.float32) * 0.1
    return {"input_ids": rng.integers(1, 150, (batch, length)), "style": style, "speed": np.float32([1])}


def _with_steady_source(graph: onnx.GraphProto) -> None:
    """Kokoro sums its pitch into a phase, and takes the angles of bins that hold only rounding errors.

    So one ulp in its input changes ONNX Runtime's own samples by a tenth and more. Here the oscillator gets a
    fixed pitch, and the bins' magnitudes stand in for their angles.
    """
    nodes = {node.name: node for node in graph.node}
    join, oscillator = (
        nodes[f"/decoder/decoder/generator/{name}"] for name in ("Concat_3", "f0_upsamp/Resize")
    )
    join.input[1] = join.input[0]
    _fix(
        graph, oscillator, 24000 / 2048
    )  # Sums of these steps are exact. ONNX Runtime adds others up with a drift.


def _with_steady_steps(graph: onnx.GraphProto) -> None:
    """A last bit can move a quantised value by a whole step, and each layer spreads that.

    One ulp in the weights moves ONNX Runtime's own result of the 12 layers of ALBERT by up to 8%, and then the
    phonemes' durations. So both are fixed here, and the output is taken before an exponential magnifies the rest.
    """
    _with_steady_source(graph)
    nodes, weights = {node.name: node for node in graph.node}, {each.name for each in graph.initializer}
    (context := nodes["/encoder/bert_encoder/Add"]).input.sort(key=weights.__contains__)
    _fix(graph, context, 0.1)
    _fix(graph, nodes["/encoder/Round"], 3)
    features = nodes["/decoder/decoder/generator/Div_4"].output[0]
    graph.output[0].CopyFrom(onnx.helper.make_empty_tensor_value_info(features))


def _fix(graph: onnx.GraphProto, node: onnx.NodeProto, number: float) -> None:
    """Gives all the elements of a node's first input this value."""
    level, fixed = f"{node.name}.level", f"{node.name}.fixed"
    graph.initializer.append(onnx.numpy_helper.from_array(np.array(number, np.float32), level))
    clip = onnx.helper.make_node("Clip", [node.input[0], level, level], [fixed])
    node.input[0] = fixed
    graph.node.insert([each.name for each in graph.node].index(node.name), clip)


_KOKORO, _LENGTHS = "onnx-community/Kokoro-82M-v1.0-ONNX", ((1, 3), (1, 15), (1, 40))
_IMAGES, _CLASSIFIER = _floats("pixel_values", 3, 224, 224), "AutoModelForImageClassification"
MODELS = {
    "minilm": Model("Xenova/all-MiniLM-L6-v2", _tokens("token_type_ids"), "onnx/model.onnx"),
    # A last bit can move a dynamically quantised value by a whole step, and each layer spreads that. On these
    # inputs ONNX Runtime differs from itself, with its optimisations off, by up to 0.064.
    "minilm-quantised": Model(
        "Xenova/all-MiniLM-L6-v2", _tokens("token_type_ids"), "onnx/model_quantized.onnx", tolerance=0.1
    ),
    "resnet50": Model("microsoft/resnet-50", _IMAGES, kind=_CLASSIFIER),
    "resnet50-dynamo": Model("microsoft/resnet-50", _IMAGES, kind=_CLASSIFIER, dynamo=True),
    "distilbert": Model("distilbert/distilbert-base-uncased", _tokens()),
    "distilbert-dynamo": Model("distilbert/distilbert-base-uncased", _tokens(), dynamo=True),
    "distilgpt2-dynamo": Model("distilbert/distilgpt2", _tokens(), dynamo=True),
    "t5-encoder": Model("google-t5/t5-small", _tokens(), part="encoder"),
    "dinov2": Model("facebook/dinov2-small", _IMAGES),
    "whisper-encoder-dynamo": Model(
        "openai/whisper-tiny", _floats("input_features", 80, 3000), dynamo=True, part="encoder"
    ),
}
SPEECH = {
    "piper": Model(
        "rhasspy/piper-voices",
        _phonemes,
        "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
        tolerance=1e-3,
        sizes=((1, 1), (1, 4), (1, 5), (1, 31), (2, 57), (1, 300)),
    ),
    "kokoro": Model(
        _KOKORO,
        _styled_phonemes,
        "onnx/model.onnx",
        tolerance=1e-3,
        sizes=_LENGTHS,
        steadied=_with_steady_source,
    ),
    "kokoro-quantised": Model(
        _KOKORO,
        _styled_phonemes,
        "onnx/model_quantized.onnx",
        tolerance=0.1,
        sizes=_LENGTHS,
        steadied=_with_steady_steps,
    ),
}
_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
UNTRAINED = {
    "minilm-untrained": Model(
        "untrained/minilm", _tokens("token_type_ids"), config={"model_type": "bert", **_MINILM}
    ),
    "resnet50-untrained": Model(
        "untrained/resnet-50", _IMAGES, kind=_CLASSIFIER, config={"model_type": "resnet", "num_labels": 1000}
    ),
}
