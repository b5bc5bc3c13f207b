"""The chat runs, on a small Llama with random weights."""

import itertools
import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import topi

DEMO = Path(__file__).parents[2] / "examples" / "chat.py"
CHAT = runpy.run_path(str(DEMO))
WORDS = 258
CONFIG = {
    "model_type": "llama",
    "hidden_size": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 1,
    "rope_theta": 100.0,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 400,
}
SHAPES = {
    "embed_tokens": (WORDS, 16),
    "norm": (16,),
    "layers.0.input_layernorm": (16,),
    "layers.0.post_attention_layernorm": (16,),
    **{f"layers.0.self_attn.{name}_proj": (8 if name in "kv" else 16, 16) for name in "qkvo"},
    **{f"layers.0.mlp.{name}_proj": (16, 16) for name in ("gate", "up", "down")},
}
RANDOM = np.random.default_rng(0)
WEIGHTS = {f"model.{name}.weight": RANDOM.normal(0, 0.5, shape).astype("f") for name, shape in SHAPES.items()}


def last_logits(tokens):
    """The same network in NumPy, with no cache."""
    w = {name.split(".")[-2]: array.astype(float) for name, array in WEIGHTS.items()}
    count, x = len(tokens), w["embed_tokens"][tokens]

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w[name]

    def rotated(x):
        turned = (x[..., :2] + 1j * x[..., 2:]) * np.exp(1j * np.arange(count)[:, None, None] * [1, 0.1])
        return np.concatenate([turned.real, turned.imag], -1)

    q, k, v = ((norm(x, "input_layernorm") @ w[f"{name}_proj"].T).reshape(count, -1, 4) for name in "qkv")
    scores = np.exp(np.einsum("hd,thd->ht", rotated(q)[-1], rotated(k).repeat(2, 1)) / 2)
    x = x[-1] + w["o_proj"] @ np.einsum("ht,thd->hd", scores / scores.sum(1)[:, None], v.repeat(2, 1)).ravel()
    gate, up = (w[f"{name}_proj"] @ norm(x, "post_attention_layernorm") for name in ("gate", "up"))
    return w["embed_tokens"] @ norm(x + w["down_proj"] @ (gate / (1 + np.exp(-gate)) * up), "norm")


@pytest.mark.parametrize("target", ["reference", pytest.param("cpu", marks=pytest.mark.long)])
def test_a_conversation_sees_all_its_turns_once_and_in_order(target):
    module, seen, picks = topi.compile(CHAT["llama"](CONFIG, WEIGHTS), target), [], iter([7, 0, 8, 9, 5])
    conversation = CHAT["Conversation"](module, lambda logits: seen.append(logits) or next(picks), 0, 100)
    answers = [list(conversation.answer(prompt, most)) for prompt, most in (([1, 2], 9), ([3], 2), ([4], 1))]
    assert answers == [[7], [8, 9], [5]] and len(module._body.program.carries) == 2
    whole = [1, 2, 7, 0, 3, 8, 9, 0, 4, 5, 0]
    assert conversation.room == 100 - len(whole)
    np.testing.assert_allclose(seen, [last_logits(whole[:end]) for end in (2, 3, 5, 6, 9)], atol=1e-4)


def test_no_character_is_printed_in_pieces():
    def decode(tokens):
        return bytes(tokens).decode(errors="replace")

    assert list(CHAT["streamed"]("añ😀b€".encode()[:-1], decode)) == ["a", "ñ", "😀", "b", ""]


def run(monkeypatch, folder, *arguments):
    monkeypatch.setattr(sys, "argv", ["chat", "--model", str(folder), "--cache", str(folder), *arguments])
    CHAT["main"]()


def test_a_missing_package_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(SystemExit, match=r"is missing: pip install .*tokenizers"):
        run(monkeypatch, tmp_path)


@pytest.mark.long
def test_a_second_run_loads_the_saved_module_and_gives_the_same_answers(monkeypatch, tmp_path, capsys):
    tokenizers, safetensors = pytest.importorskip("tokenizers"), pytest.importorskip("safetensors.numpy")
    with pytest.raises(SystemExit, match=r"config\.json is missing"):
        run(monkeypatch, tmp_path)
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(dict(zip(letters, itertools.count())), []))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        tokenizers.pre_tokenizers.ByteLevel(),
        tokenizers.decoders.ByteLevel(),
    )
    tokenizer.add_special_tokens([CHAT["START"], CHAT["END"]])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    safetensors.save_file(WEIGHTS, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    printed = []
    for seed in ("1", "1", "2"):
        monkeypatch.setattr("builtins.input", lambda _, lines=iter(["Hello", "And?", ""]): next(lines))  # noqa: B008
        run(monkeypatch, tmp_path, "--temperature", "1", "--most-tokens", "20", "--seed", seed)
        printed.append(capsys.readouterr())
    assert ["Compiling" in each.err for each in printed] == [True, False, False]
    assert printed[0].out == printed[1].out != printed[2].out
    with pytest.raises(SystemExit, match="room for 400 more tokens"):
        run(monkeypatch, tmp_path, "long " * 100)
