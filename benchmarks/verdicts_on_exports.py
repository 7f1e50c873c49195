"""`compare` on PyTorch's outputs from a GPU, against ONNX files that PyTorch has exported.

Each model runs in four arithmetics and under autocast, and then with faults in its weights.
"""

import argparse
import copy
import multiprocessing
import tempfile
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch_models import FRAMES, MODELS, TOKENS, VOCABULARY
from verdict_cases import numbers

from twinfer_harness.cli.terminal import say
from twinfer_harness.compare import compare
from twinfer_harness.selftest.dumps.score import LARGE

HONEST = ("float32", "tf32", "float16", "bfloat16", "autocast float16", "autocast bfloat16")
FAULTY = ("float32", "float16", "float32", "bfloat16") * 4


def given(shape, seed):
    if shape == TOKENS:
        tokens = np.random.default_rng(seed).integers(5, VOCABULARY, shape[1] if seed % 5 else 1)
        return torch.ones(shape, dtype=torch.int64) * torch.from_numpy(tokens)
    return torch.from_numpy(numbers(shape, seed)).float()


def calibrated(model, shape):
    """The model, with batch norms that have seen data and are not all alike."""
    norms = [part for part in model.eval().modules() if isinstance(part, nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = None
        norm.weight.uniform_(0.4, 0.9)
        norm.bias.uniform_(0, 0.6)
    if norms:
        model(torch.cat([given(shape, seed) for seed in range(100, 116)]))
    return model.eval()


def run(model, x, how, tamper=lambda model: None):
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = how == "tf32"
    dtype, casts = getattr(torch, how.split()[-1].replace("tf", "float")), "autocast" in how
    held = torch.float32 if casts else dtype
    tamper(model := copy.deepcopy(model).to("cuda", held))
    with torch.autocast("cuda", dtype if casts else None, enabled=casts):
        y = model(x.to("cuda", held if x.is_floating_point() else x.dtype))
    return y.double().cpu().numpy().astype(np.float32)


def weaken(random, least, model):
    """Loses a share, from `least` to 1, of a layer's last term or channel, or a tenth of all."""
    layers = [weights for weights in model.parameters() if weights.dim() > 1]
    weights, share = layers[random.integers(len(layers))], least ** random.random()
    losses = (weights[:, -1], share), (weights[-1], share), (weights, share / 10)
    part, loss = losses[random.integers(len(losses))]
    part.mul_(1 - loss)


@torch.no_grad()
def measure(folds, job):
    """For each run, its row and what is counted about it."""
    name, seed = job
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    make, shape = MODELS[name]
    model, x, random = calibrated(make(), shape), given(shape, seed), np.random.default_rng(seed)
    # cuDNN's recurrent layers take the GPU's own tanh.
    suffix, rows = "+fast-tanh" * (shape == FRAMES), []
    with tempfile.TemporaryDirectory() as folder:
        path, names = Path(folder, "model.onnx"), {"input_names": ["x"], "output_names": ["y"]}
        torch.onnx.export(
            model, (x,), path, opset_version=18, dynamo=False, do_constant_folding=folds, **names
        )

        def judged(y, arithmetic):
            return compare(path, {"x": x.numpy(), "y": y}, arithmetic=arithmetic + suffix)

        honest, truth = {how: run(model, x, how) for how in HONEST}, run(model, x, "float64")
        for how, y in honest.items():
            arithmetic = how.split()[-1]
            counted = [judged(y, arithmetic).verdict.value]
            if arithmetic != "float32":
                result = judged(y, "float32")
                counted += [f"undeclared {result.verdict.value}", f"fits {result.fits}"]
            rows.append((how, counted))
        for how in FAULTY:
            y = run(model, x, how, partial(weaken, random, 1e-4 if how == "float32" else 0.03))
            if np.linalg.norm(y - honest[how]) > LARGE * np.linalg.norm(honest[how] - truth):
                result = judged(y, how)
                rows.append(("large faults", [result.verdict.value, f"fits {result.fits}"]))
    for row, counted in rows:
        say(f"{name}, seed {seed}, {row}: {', '.join(counted)}")
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(3))
    parser.add_argument("--fold", action="store_true", help="Fold batch norms in the export.")
    options, totals = parser.parse_args(), defaultdict(Counter)
    jobs = [(name, seed) for name in options.models for seed in options.seeds]
    with multiprocessing.get_context("spawn").Pool() as pool:
        for rows in pool.imap_unordered(partial(measure, options.fold), jobs):
            for row, counted in rows:
                totals[row].update(counted)
    for row, counts in totals.items():
        say(f"{row}: {'; '.join(f'{what}: {count}' for what, count in sorted(counts.items()))}")


if __name__ == "__main__":
    main()
