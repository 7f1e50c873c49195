"""Streams a chat model's answer, choosing the likeliest token at each step.

Get the model, in float32 or with 4-bit weights, and its tokenizer:

    pip install "tokenizers<1" huggingface_hub
    hf download HuggingFaceTB/SmolLM2-135M-Instruct --local-dir smol \\
        tokenizer.json onnx/model.onnx onnx/model_q4.onnx
    python examples/generate.py smol/onnx/model_q4.onnx smol/tokenizer.json "Why is the sky blue?"

Any decoder will do that takes `input_ids`, `attention_mask` and a `past_key_values` cache.
"""

import argparse
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

import twinfer

CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
END_OF_TURN, END_OF_TEXT = "<|im_end|>", "<|endoftext|>"


def generate(model: twinfer.Model, prompt: Sequence[int]) -> Iterator[int]:
    """The tokens that follow `prompt`, without end."""
    sequence, held, new = model.sequence(), 0, list(prompt)
    while True:
        total = held + len(new)
        inputs = {"input_ids": [new], "attention_mask": np.ones((1, total), np.int64)}
        if "position_ids" in model.input_names:
            inputs["position_ids"] = np.arange(held, total)[None]
        token = int(sequence.run(inputs)["logits"][0, -1].argmax())
        yield token
        held, new = total, [token]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="an .onnx file")
    parser.add_argument("tokenizer", help="its tokenizer.json")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=128, help="the most to generate")
    parser.add_argument("--backend", default="opencl")
    parser.add_argument("--device")
    given = parser.parse_args()

    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(given.tokenizer)
    is_chat = tokenizer.token_to_id(END_OF_TURN) is not None
    end = tokenizer.token_to_id(END_OF_TURN if is_chat else END_OF_TEXT)
    prompt = tokenizer.encode(CHAT.format(given.prompt) if is_chat else given.prompt).ids
    model = twinfer.load(given.model, given.backend, given.device)

    answer, shown = [], 0
    for token in itertools.islice(generate(model, prompt), given.tokens):
        if token == end:
            break
        answer.append(token)
        # A token may end in the middle of a character, which then waits for the next.
        text = tokenizer.decode(answer).rstrip("\N{REPLACEMENT CHARACTER}")
        print(text[shown:], end="", flush=True)
        shown = len(text)
    print()


if __name__ == "__main__":
    main()
