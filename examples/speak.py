"""Speaks a text into a WAV file, with Piper's voice en_US-ljspeech-medium from Hugging Face.

It needs ``pip install onnx huggingface_hub``, and the program espeak-ng, which spells the text in phonemes.
The first run compiles the voice and saves the module. Later runs load that, whatever their text.
"""

import argparse
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
import unicodedata
import wave
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path

import numpy as np
import numpy.typing as npt

import genericfunc
import topi

REPOSITORY = "rhasspy/piper-voices"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "genericfunc-speak"
START, GAP, END = "^", "_", "$"
PAUSE_SECONDS = 0.2


def fetched(name: str) -> Path:
    """A file of the voice. One that was downloaded before needs no network."""
    try:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
    except ImportError:
        sys.exit("The voice comes from Hugging Face. Run: pip install huggingface_hub")
    if isinstance(path := try_to_load_from_cache(REPOSITORY, name), str):
        return Path(path)
    try:
        return Path(hf_hub_download(REPOSITORY, name))
    except Exception as error:  # The hub's client has no one base class for failures of the network.
        sys.exit(f"Could not download {name} from {REPOSITORY} on Hugging Face: {error}")


def phonemes_of(clause: str, language: str) -> str:
    # The text goes to the standard input, where it cannot be taken for an option.
    command = ["espeak-ng", "-q", "--ipa", "-b", "1", "-v", language, "--stdin"]
    done = subprocess.run(command, input=clause, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        sys.exit(f"espeak-ng failed: {done.stderr.strip()}")
    return " ".join(re.sub(r"\([\w-]+\)", "", done.stdout).split())  # It marks foreign words, as in "(fr)".


def sentences_of(text: str, language: str) -> Iterator[str]:
    """Each in phonemes. espeak-ng drops the punctuation, which the voice needs for its pauses and its tune."""
    clauses = []
    for words, mark in re.findall(r"(.+?)(?:([,;:.!?])[\"')]*(?:\s+|$)|$)", " ".join(text.split())):
        if spoken := phonemes_of(words, language):
            clauses.append(spoken + mark)
        if clauses and mark in (".", "!", "?"):
            yield " ".join(clauses)
            clauses = []
    if clauses:
        yield " ".join(clauses)


def ids_of(phonemes: str, table: Mapping[str, Sequence[int]]) -> list[int]:
    """The voice was trained with a gap after each symbol. Symbols that it does not know are left out."""
    known = [symbol for symbol in unicodedata.normalize("NFD", phonemes) if symbol in table]
    return [number for symbol in GAP.join([START, *known, END]) for number in table[symbol]]


def module_of(model: Path, target: str, cache: Path) -> topi.Module:
    """Loads the module that an earlier run saved, or else compiles and saves it."""
    key = f"{model.resolve()} {genericfunc.Target(target)} {metadata.version('genericfunc')}"
    saved = cache / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.topi"
    if saved.exists():
        try:
            return topi.load(saved)
        except topi.ModuleFileError as error:
            print(f"The saved module is of no use. {error}", file=sys.stderr)
    print(f"Compiling the voice for {target}. Only the first run does that.", file=sys.stderr)
    module = topi.compile(topi.onnx.load(model), target)
    try:
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)  # A module holds machine code.
        module.save(saved)
    except (OSError, genericfunc.Error) as error:
        print(f"The module could not be saved, so the next run will compile again. {error}", file=sys.stderr)
    return module


def write_wav(path: Path, samples: npt.NDArray[np.float32], rate: int) -> None:
    """In 16 bits, as loud as it can be without clipping."""
    scaled = samples * (32767 / max(float(np.abs(samples).max()), 0.01))
    with path.open("wb") as stream, wave.open(stream, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(np.rint(scaled).astype(np.int16).tobytes())


def speak(text: str, target: str, output: Path, cache: Path) -> None:
    if shutil.which("espeak-ng") is None:
        sys.exit("The program espeak-ng is missing. Run: apt install espeak-ng, or brew install espeak-ng")
    if not output.parent.is_dir():
        sys.exit(f"There is no folder {output.parent} to write into.")
    genericfunc.Target(target)  # A misspelt one is refused before any download.
    settings = json.loads(fetched(f"{VOICE}.json").read_text("utf-8"))
    if not (sentences := list(sentences_of(text, settings["espeak"]["voice"]))):
        sys.exit("The text has nothing to say.")
    module, rate = module_of(fetched(VOICE), target, cache), settings["audio"]["sample_rate"]
    scales = np.float32([settings["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")])

    start, parts = time.perf_counter(), []
    for sentence in sentences:
        ids = np.array([ids_of(sentence, settings["phoneme_id_map"])])
        sound = module(input=ids, input_lengths=np.array([ids.size]), scales=scales)
        parts += [np.asarray(sound).ravel(), np.zeros(int(PAUSE_SECONDS * rate), np.float32)]
    seconds, samples = time.perf_counter() - start, np.concatenate(parts)
    write_wav(output, samples, rate)
    print(f"{output}: {samples.size / rate:.1f} s of speech, made in {seconds:.2f} s on {target}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", default="This sentence was spoken by a tensor compiler.")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("-o", "--output", type=Path, default=Path("speech.wav"))
    parser.add_argument("--cache", type=Path, default=CACHE, help="the folder for the saved module")
    options = parser.parse_args()
    try:
        speak(options.text, options.target, options.output, options.cache)
    except (genericfunc.Error, ImportError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
