"""Compares an artifact's logits with those of its source: in transformers in fp32, or in onnxruntime."""

from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tsrun
from tscompile import emulation
from tscompile.checkpoint.source import locate
from tscompile.errors import BuildError
from tscompile.expectation import SAMPLE
from tscompile.frontend import PathLike
from tscompile.progress import bar
from tscompile.quant.samples import start_of
from tscompile.source_model import is_quantized, reference_logits
from tsrun.artifact import Artifact
from tsrun.devices import select_targets
from tsrun.model import Model
from tsrun.schema import ModelInfo
from tsrun.text.tokenizer import Tokenizer

DECODED = 192  # positions checked one at a time: more than a page, so that they cross a boundary
TOKEN_CHARACTERS = 32  # read for each token that is wanted, which is ample
# The mean KL that passes: on a CPU and elsewhere, for each --quant, and what other lossy formats allow.
CPU_KL, ACCELERATOR_KL = 0.001, 0.003
QUANT_KL = {"int8": 0.005, "fp8": 0.04, "int4": 0.15}
QUANTIZED_KV_KL = QUANTIZED_SOURCE_KL = 0.005


@dataclass(frozen=True)
class Agreement:
    positions: int
    mean_kl: float
    max_kl: float
    top1: float


def agreement(expected: torch.Tensor, found: torch.Tensor) -> Agreement:
    """KL is of `found` from `expected`, in nats. A logit that is not finite counts as infinitely wrong."""
    # A few rows at a time, as doubles of a vocabulary are big.
    rows = zip(torch.split(expected, 64), torch.split(found, 64), strict=True)
    logs = ((p.double().log_softmax(1), q.double().log_softmax(1)) for p, q in rows)
    kl = torch.cat([(p.exp() * (p - q)).sum(1) for p, q in logs]).nan_to_num(torch.inf, torch.inf)
    top1 = (expected.argmax(1) == found.argmax(1)).double().mean()
    return Agreement(len(kl), float(kl.mean()), float(kl.max()), float(top1))


@dataclass(frozen=True)
class Verdict:
    target: str
    executed: str
    max_kl: float  # the mean KL that the target should stay under
    paths: dict[str, Agreement]


def load_emulated(path: PathLike, device: str | None = None) -> Model:
    return emulation.emulate(path, device)[0]


def compare(model: Model, ids: list[int], expected: torch.Tensor, decoded: int = DECODED) -> dict[str, Agreement]:
    """Checks each way in which the runtime computes logits against `expected`, which has every position."""
    spread = np.unique(np.linspace(0, len(ids) - 1, model.engine.device.plan["max_sequences"]).round().astype(int))
    paths = {
        "prefill": (spread.tolist(), False),  # few outputs, so the steps are as large as they can be
        "chunked prefill": (list(range(len(ids))), False),
        "decode": (list(range(max(0, len(ids) - decoded), len(ids))), True),
    }
    return {
        name: agreement(expected[positions], torch.from_numpy(model.logits(ids, positions, stepwise=stepwise)))
        for name, (positions, stepwise) in paths.items()
    }


def sample_tokens(info: ModelInfo, tokenizer: Tokenizer, text: Path | None, count: int) -> list[int]:
    count = min(count, info["max_context"])
    if not (text or tokenizer):
        return [int(token) for token in np.random.default_rng(0).integers(info["vocabulary"], size=count)]
    ids = tokenizer.encode(start_of(text or SAMPLE, TOKEN_CHARACTERS * (count + 64)), add_special_tokens=True)
    if not ids or max(ids[:count]) >= info["vocabulary"]:
        raise BuildError(f"{text or SAMPLE} is empty, or has tokens that the model lacks. Give another text.")
    return list(islice(ids if text else cycle(ids), count))


def kl_limit(backend: str, options: dict[str, Any], quantized_source: bool) -> float:
    exact = CPU_KL if backend == "cpu" else ACCELERATOR_KL
    weights = max(exact, QUANT_KL.get(options.get("quant", ""), 0), QUANTIZED_SOURCE_KL * quantized_source)
    return round(weights + QUANTIZED_KV_KL * bool(options.get("kv_dtype")), 6)


def verify(
    artifact: Path,
    against: str,
    text: Path | None,
    tokens: int,
    emulate: bool,
    device: str | None,
    revision: str | None = None,
    lora: str | None = None,
) -> Verdict:
    if emulate:
        model, executed = emulation.emulate(artifact, device)
    else:
        model = tsrun.load(artifact, device=device)
        provider = getattr(model.engine.device, "provider", None)
        executed = f"its ONNX graphs, on {provider}" if provider else "its machine code, on this machine"
    with model:
        if model.info["random_weights"]:
            raise BuildError(f"{artifact} has random weights. Build it without --random-weights to verify it.")
        ids, location = sample_tokens(model.info, model.tokenizer, text, tokens), locate(against, revision)
        with bar("Running the source model") as report:
            expected = reference_logits(location, ids, lora=lora)
            report(1, 1)
        if expected.shape[1] != model.info["vocabulary"]:
            raise BuildError(f"{against} and {artifact} have different vocabularies. Name the artifact's own model.")
        with bar("Running the artifact") as report:
            results = compare(model, ids, expected)
            report(1, 1)
    with Artifact(artifact) as opened:
        options, backend = opened.manifest["options"], select_targets(opened, model.target)[0]["backend"]
    return Verdict(model.target, executed, kl_limit(backend, options, is_quantized(location)), results)
