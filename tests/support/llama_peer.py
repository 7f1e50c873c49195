"""llama.cpp's times for a decoder of given sizes, with seeded weights in its format Q4_0.

That format has blocks of 32, and its products round the activations to bytes.
"""

import json
import statistics
import subprocess

import numpy as np

PROGRAM = "llama-bench"
_PROMPT, _TOKENS = 128, 64


def write(path, sizes):
    import gguf

    random, writer = np.random.default_rng(0), gguf.GGUFWriter(path, "llama")
    writer.add_context_length(2048)
    writer.add_embedding_length(sizes.width)
    writer.add_block_count(sizes.layers)
    writer.add_feed_forward_length(sizes.hidden)
    writer.add_head_count(sizes.heads)
    writer.add_head_count_kv(sizes.groups)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(sizes.vocabulary)
    writer.add_tokenizer_model("no_vocab")

    def matrix(name, depth, columns):
        weights = random.standard_normal((columns, depth), np.float32) * depth**-0.5
        kind = gguf.GGMLQuantizationType.Q4_0
        writer.add_tensor(f"{name}.weight", gguf.quantize(weights, kind), raw_dtype=kind)

    def norm(name):
        writer.add_tensor(f"{name}.weight", np.ones(sizes.width, np.float32))

    width, shared, hidden = sizes.width, sizes.groups * sizes.channels, sizes.hidden
    shapes = {"attn_q": (width, width), "attn_k": (width, shared), "attn_v": (width, shared)}
    shapes |= {"attn_output": (width, width), "ffn_down": (hidden, width)}
    shapes |= {"ffn_gate": (width, hidden), "ffn_up": (width, hidden)}
    for layer in range(sizes.layers):
        norm(f"blk.{layer}.attn_norm")
        norm(f"blk.{layer}.ffn_norm")
        for name, shape in shapes.items():
            matrix(f"blk.{layer}.{name}", *shape)
    norm("output_norm")
    for name in "token_embd", "output":
        matrix(name, width, sizes.vocabulary)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def figures(path, threads):
    """The median seconds of a prompt, and of a token after one, as `generation.py` names them."""

    def seconds(*work):
        command = [PROGRAM, "-m", path, "-t", threads, "-r", 3, "-o", "json", *work]
        done = subprocess.run(list(map(str, command)), capture_output=True, check=True)
        return statistics.median(json.loads(done.stdout)[0]["samples_ns"]) / 1e9

    token = seconds("-p", 0, "-n", _TOKENS, "-d", _PROMPT) / _TOKENS
    return {"prompt": seconds("-p", _PROMPT, "-n", 0), "token": token}
