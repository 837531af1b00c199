"""Replays an artifact's reference logits through every bucket's kernels, on this machine."""

import json
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tsrun.artifact import Artifact
from tsrun.model import Model
from tsrun.schema import REFERENCE, Reference

OWN_ERROR = 0.5  # between two paths through random weights; unrelated logits are 1.4 apart
TOP_K = 4


@dataclass(frozen=True)
class Report:
    target: str
    independent: bool  # false where the artifact stores no logits, and its own first bucket stood in for them
    max_error: float
    errors: dict[int, float]  # by bucket
    sampler: bool

    @property
    def passed(self) -> bool:
        return self.sampler and all(error <= self.max_error for error in self.errors.values())

    def __str__(self) -> str:
        against = "the reference logits" if self.independent else "its own decoding: the artifact stores no reference"
        lines = [f"target {self.target}, against {against}"]
        for tokens, error in self.errors.items():
            verdict = "ok" if error <= self.max_error else f"WRONG (the limit is {self.max_error:.0%})"
            lines.append(f"  {f'steps of {tokens}':16}error {error:7.2%}  {verdict}")
        return "\n".join([*lines, f"  {'sampler':31}{'ok' if self.sampler else 'WRONG'}"])


def _error(found: NDArray[np.float32], expected: NDArray[np.float64]) -> float:
    """Relative to the spread of the logits, as their mean does not matter. Infinite if any is not finite."""
    if not (np.isfinite(found).all() and np.isfinite(expected).all()):
        return float("inf")
    spread = expected.var(axis=1).mean()
    return float(np.sqrt((found - expected).var(axis=1).mean() / spread)) if spread else float("inf")


def _own_reference(model: Model) -> Reference:
    tokens = [7919 * index % model.info["vocabulary"] for index in range(1, min(8, model.context) + 1)]
    ids = list(range(min(256, model.info["vocabulary"])))
    logits = model.logits(tokens, stepwise=True)[:, ids].tolist()
    positions = list(range(len(tokens)))
    return {
        "tokens": tokens,
        "positions": positions,
        "ids": [ids] * len(tokens),
        "logits": logits,
        "max_error": OWN_ERROR,
    }


def _replay(model: Model, reference: Reference, bucket: int) -> float:
    """The bucket runs as much of the text as it holds, however little of it that fills."""
    room = model.context if bucket == 1 else min(model.context, bucket)
    count = sum(position < room for position in reference["positions"])
    positions, device = reference["positions"][:count], model.engine.device
    device.smallest_bucket = bucket
    try:
        logits = model.logits(reference["tokens"][: positions[-1] + 1], positions, stepwise=bucket == 1)
    finally:
        device.smallest_bucket = 1
    found = np.take_along_axis(logits, np.array(reference["ids"][:count]), 1)
    return _error(found, np.array(reference["logits"][:count]))


def _samples_well(model: Model, token: int) -> bool:
    logits = model.logits([token])[0, : model.info["sampled_vocabulary"]]
    if not np.isfinite(logits).all():
        return False
    for temperature, top_k in ((0, 1), (1, min(TOP_K, len(logits)))):
        picked = model.generate(
            [token], max_tokens=1, temperature=temperature, top_k=top_k, seed=0, ignore_eos=True,
            repetition_penalty=1, presence_penalty=0, frequency_penalty=0,
        ).token_ids[0]  # fmt: skip
        if not (0 <= picked < len(logits) and logits[picked] >= np.sort(logits)[-top_k] - 1e-3):
            return False
    return True


def check(model: Model, artifact: Artifact) -> Report:
    independent = REFERENCE in artifact
    reference: Reference = json.loads(artifact.read(REFERENCE)) if independent else _own_reference(model)
    buckets = [bucket["tokens"] for bucket in model.engine.device.plan["buckets"]]
    errors = {tokens: _replay(model, reference, tokens) for tokens in buckets}
    sampler = _samples_well(model, reference["tokens"][0])
    return Report(model.target, independent, reference["max_error"], errors, sampler)
