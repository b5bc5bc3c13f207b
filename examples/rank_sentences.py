"""Ranks sentences by how close each is in meaning to a question, with all-MiniLM-L6-v2 from Hugging Face.

It needs ``pip install onnx huggingface_hub tokenizers``.
"""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import topi

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "Let the dough rise overnight, then bake it in a hot oven.",
    "Loop tiling keeps a matrix product's operands in the cache.",
    "The train to the coast leaves at a quarter past nine.",
    "A profiler shows where a slow program spends its time.",
    "Swallows fly south before the first frost.",
]


@topi.jit
def similarities(states, mask):
    """Of the first sentence to each of the others. A sentence's vector is the sum of its tokens'."""
    vectors = topi.sum(states * topi.astype(mask, states.dtype)[..., None], 1)
    vectors = vectors / topi.sqrt(topi.sum(vectors * vectors, 1, keepdims=True))
    return vectors[1:] @ vectors[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="How can I make my code run faster?")
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--target", default="cpu")
    options = parser.parse_args()

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch([options.question, *options.sentences])
    ids, mask = (
        np.array([encoding.ids for encoding in encoded]),
        np.array([encoding.attention_mask for encoding in encoded]),
    )

    model = topi.compile(topi.onnx.load(hf_hub_download(REPOSITORY, "onnx/model.onnx")), options.target)
    states = model(input_ids=ids, attention_mask=mask, token_type_ids=np.zeros_like(ids))
    print(options.question)
    for score, sentence in sorted(
        zip(similarities(states, mask), options.sentences, strict=True), reverse=True
    ):
        print(f"  {score:5.2f}  {sentence}")


if __name__ == "__main__":
    main()
