"""A chat with SmolLM2-135M-Instruct, whose answers appear as they are made.

It needs ``pip install huggingface_hub tokenizers safetensors``. The first run downloads 270 MB, and compiles the
network for the target. Later runs load the saved module. Give one question, or none for a conversation.
"""

import argparse
import hashlib
import itertools
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  It teaches NumPy the bfloat16 in which the weights are stored.
import numpy as np
import platformdirs

import genericfunc
import topi
from schedules import te

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
START, END = "<|im_start|>", "<|im_end|>"

Config = Mapping[str, Any]


def llama(config: Config, weights: Mapping[str, np.ndarray]) -> topi.Graph:
    """From new tokens and each layer's past keys and values, to the next token's logits and the longer caches."""
    width, heads, groups = (
        config[key] for key in ("hidden_size", "num_attention_heads", "num_key_value_heads")
    )
    layers, depth, half = config["num_hidden_layers"], width // heads, width // heads // 2
    frequencies = (config["rope_theta"] ** -(np.arange(half) / half)).astype("float32")
    table = weights["model.embed_tokens.weight"]

    def norm(x: Any, name: str) -> Any:
        return topi.rms_norm(x, width, weights[f"model.{name}.weight"], config["rms_norm_eps"])

    def project(x: Any, name: str) -> Any:
        return topi.linear(x, weights[f"model.{name}_proj.weight"])

    def by_head(x: Any, count: int) -> Any:
        return topi.permute_dims(topi.reshape(x, (x.shape[0], count, depth)), (1, 0, 2))

    def step(tokens: Any, past: Sequence[Any]) -> tuple[Any, ...]:
        count, start = tokens.shape[0], past[0].shape[1]
        places = topi.arange(start, start + count)
        is_seen = topi.arange(start + count) <= places[:, None]
        angles = topi.astype(places, "float32")[:, None] * frequencies
        cos, sin = topi.cos(angles), topi.sin(angles)

        def rotated(x: Any) -> Any:
            first, second = x[..., :half], x[..., half:]
            return topi.concat([first * cos - second * sin, second * cos + first * sin], -1)

        x, present = topi.embedding(tokens, table), []
        for at in range(layers):
            h, own = norm(x, f"layers.{at}.input_layernorm"), f"layers.{at}.self_attn"
            query = rotated(by_head(project(h, f"{own}.q"), heads))
            # An output that appends to an input is what `start` keeps in place.
            keys = topi.concat([past[2 * at], rotated(by_head(project(h, f"{own}.k"), groups))], 1)
            values = topi.concat([past[2 * at + 1], by_head(project(h, f"{own}.v"), groups)], 1)
            present += [keys, values]
            h = topi.scaled_dot_product_attention(query, keys, values, is_seen, enable_gqa=True)
            x = x + project(topi.reshape(topi.permute_dims(h, (1, 0, 2)), (count, width)), f"{own}.o")
            h, own = norm(x, f"layers.{at}.post_attention_layernorm"), f"layers.{at}.mlp"
            x = x + project(topi.silu(project(h, f"{own}.gate")) * project(h, f"{own}.up"), f"{own}.down")
        return topi.linear(norm(x[-1:], "norm"), weights.get("lm_head.weight", table))[0], *present

    cache = te.placeholder((groups, te.var("past"), depth))
    return topi.capture(step, te.placeholder((te.var("new"),), "int64"), [cache] * (2 * layers))


@topi.jit
def sample(key: Any, turn: Any, logits: Any, temperature: Any) -> Any:
    return topi.random.categorical(topi.random.fold_in(key, turn), logits / temperature)


def chooser(temperature: float, seed: int) -> Callable[[np.ndarray], int]:
    """Picks a token by its logits. At the temperature 0, that is the likeliest."""
    if not temperature:
        return lambda logits: int(logits.argmax())
    key, turns = topi.random.key(seed), itertools.count()
    return lambda logits: int(sample(key, np.array(next(turns)), logits, np.array(temperature, "float32")))


class Conversation:
    """Each token goes through the network once, since the session keeps its keys and values."""

    def __init__(self, module: topi.Module, choose: Callable[[np.ndarray], int], end: int, room: int) -> None:
        self._session = module.start(
            carry=dict(zip(module.output_names[1:], module.input_names[1:], strict=True))
        )
        self._choose, self._end, self._unread = choose, end, list[int]()
        self.room = room
        """How many more tokens the network can take."""

    def answer(self, prompt: Sequence[int], most: int) -> Iterator[int]:
        """At most this many tokens. The network later sees `end` after them, even if they were cut short."""
        self.room -= len(prompt)
        tokens = [*self._unread, *prompt]
        for _ in range(max(min(most, self.room), 1)):
            token = self._choose(self._session(np.array(tokens, "int64")))
            self.room, self._unread = self.room - 1, [self._end]
            if token == self._end:
                return
            tokens, self._unread = [token], [token, self._end]
            yield token
        self.room -= 1


def streamed(tokens: Iterable[int], decode: Callable[[list[int]], str]) -> Iterator[str]:
    """Their text, piece by piece. A token may end inside a character, which then waits for the rest of its bytes."""
    waiting: list[int] = []
    for token in tokens:
        waiting.append(token)
        if not (text := decode(waiting)).endswith("\N{REPLACEMENT CHARACTER}"):
            waiting = []
            yield text
    yield decode(waiting).rstrip("\N{REPLACEMENT CHARACTER}")


def saved_module(path: Path, build: Callable[[], topi.Graph], target: str) -> topi.Module:
    """The module at `path`. If that is missing or of no use here, it is compiled and saved first."""
    try:
        return topi.load(path)
    except topi.ModuleFileError:
        print(f"Compiling for '{target}', into {path}", file=sys.stderr)
    module = topi.compile(build(), target)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        module.save(path)
    except (OSError, genericfunc.Error) as error:
        print(f"The next run will compile it again: {error}", file=sys.stderr)
    return module


def fetched(model: str, name: str) -> Path:
    """A file of the model, which is a folder or the name of a repository on Hugging Face."""
    if Path(model).is_dir():
        if not (path := Path(model, name)).is_file():
            raise SystemExit(f"{path} is missing.")
        return path
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, name))
    except Exception as error:  # The hub's client has no one base for its errors and those of the network.
        raise SystemExit(
            f"{name} of {model} could not be fetched. --model also takes a folder.\n{error}"
        ) from None


def questions(first: str | None) -> Iterator[str]:
    if first is not None:
        yield first
        return
    print("Ask something. An empty line ends the chat.", file=sys.stderr)
    try:
        yield from iter(lambda: input("> ").strip(), "")
    except EOFError:
        print()


def chat(options: argparse.Namespace) -> None:
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    target = genericfunc.Target(options.target)
    config = json.loads(fetched(options.model, "config.json").read_bytes())
    extras = ("rope_scaling", "attention_bias", "mlp_bias")
    if config.get("model_type") != "llama" or "rope_theta" not in config or any(map(config.get, extras)):
        raise SystemExit(f"{options.model} is not a plain Llama, as SmolLM2 is.")
    tokenizer = Tokenizer.from_file(str(fetched(options.model, "tokenizer.json")))
    if (end := tokenizer.token_to_id(END)) is None:
        raise SystemExit(f"{options.model} has no token {END}, so it was not trained for this kind of chat.")
    file = fetched(options.model, "model.safetensors").resolve()

    def build() -> topi.Graph:
        return llama(config, {name: array.astype("float32") for name, array in load_file(file).items()})

    recipe = Path(__file__).read_bytes(), config, str(file), file.stat().st_mtime_ns, str(target)
    name = hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]
    module = saved_module(options.cache / f"{name}.topi", build, options.target)
    choose = chooser(options.temperature, options.seed)
    conversation, before = (
        Conversation(module, choose, end, config["max_position_embeddings"]),
        f"{START}system\n{SYSTEM}{END}",
    )
    for question in questions(options.question):
        prompt = tokenizer.encode(f"{before}\n{START}user\n{question}{END}\n{START}assistant\n").ids
        if len(prompt) >= conversation.room:
            raise SystemExit(
                f"The model has room for {max(conversation.room, 0):,} more tokens, which is too few."
            )
        for text in streamed(conversation.answer(prompt, options.most_tokens), tokenizer.decode):
            print(text, end="", flush=True)
        print()
        before = ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?")
    parser.add_argument("--target", default="cpu", help="such as cpu, opencl or cuda")
    parser.add_argument(
        "--temperature", type=float, default=0, help="0, the default, picks the likeliest token"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--most-tokens", type=int, default=256, help="in one answer")
    parser.add_argument("--model", default=REPOSITORY, help="a repository on Hugging Face, or a folder")
    folder = platformdirs.user_cache_path("genericfunc-chat")
    parser.add_argument("--cache", type=Path, default=folder, help=f"for saved modules; by default {folder}")
    options = parser.parse_args()
    if not options.temperature >= 0 or options.most_tokens < 1:
        parser.error("--temperature is at least 0, and --most-tokens at least 1.")
    try:
        chat(options)
    except ModuleNotFoundError as error:
        raise SystemExit(
            f"{error.name} is missing: pip install huggingface_hub tokenizers safetensors"
        ) from None
    except genericfunc.Error as error:
        raise SystemExit(str(error)) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


if __name__ == "__main__":
    main()
