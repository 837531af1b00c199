"""Checks an artifact that this machine cannot run, by evaluating its graph on its stored weights, layer by layer."""

import json
import math
from dataclasses import replace
from pathlib import Path

import torch

from tscompile.errors import BuildError
from tscompile.frontend import read_source
from tscompile.ir import storage
from tscompile.ir.constants import Banks, Stored
from tscompile.ir.graph import Graph, Node
from tscompile.ir.ops import Banked
from tscompile.ir.parallel import AllReduce
from tscompile.ir.quantized import TORCH_DTYPES, Data, Quantized
from tscompile.ir.types import Weight
from tscompile.ir.weights import Reader
from tscompile.progress import bar
from tscompile.quant.samples import Walk
from tscompile.verify import Verdict, agreement, kl_limit, sample_tokens
from tsrun.artifact import Artifact
from tsrun.devices import select_targets
from tsrun.schema import TargetEntry
from tsrun.text.tokenizer import Tokenizer

EXECUTED = "no machine code; its stored weights were evaluated in torch"
DTYPES: dict[str, torch.dtype] = {"fp8": torch.uint8, "u8": torch.uint8, "i8": torch.int8, **TORCH_DTYPES}  # type: ignore[dict-item]


def unpack(data: bytearray, kind: Weight) -> torch.Tensor:
    """The inverse of `ir.weights.pack`."""
    layout, rows, columns = kind.layout, math.prod(kind.shape[:-1]), kind.shape[-1]
    width = layout.padded(rows, columns)[1]
    panels = torch.frombuffer(data, dtype=DTYPES[kind.dtype]).view(-1, width // layout.run, layout.height, layout.run)
    return panels.transpose(1, 2).reshape(-1, width)[:rows, :columns].reshape(kind.shape)


def join_parts(arrays: dict[str, torch.Tensor], kind: Weight) -> Data:
    """The inverse of `ir.weights.split_parts`."""
    codes, format = arrays[""], kind.quantization
    if format is None:
        return codes
    if format.bits == 4:
        fours = torch.unflatten(codes, 1, (-1, 4))
        codes = torch.cat([fours & 15, fours >> 4], 2).flatten(1)
    row_scales = arrays["_rows"][:, 0]
    return Quantized(format, codes[:, : kind.shape[1]], row_scales, arrays.get("_scales"), arrays.get("_zeros"))


def stored_model(artifact: Artifact, target: TargetEntry, rank: int = 0) -> tuple[Graph, Reader]:
    """Experts are read one at a time."""
    try:
        graph = storage.from_data(json.loads(artifact.read(target["graph"])))
    except (LookupError, TypeError, AttributeError, ImportError):
        raise BuildError(f"{artifact.path} has no graph that this release can evaluate. Build it again.") from None
    entries = artifact.plan(target, rank)["weights"]
    counts = {n.inputs[1]: n.op.banks for n in graph.nodes if isinstance(n.op, Banked) and n.inputs[2:]}
    banks = {name: Banks(tuple(Stored(f"{name} {bank}") for bank in range(count))) for name, count in counts.items()}

    def read(label: str) -> Data:
        name, _, bank = label.partition(" ")
        whole, arrays = graph.type(name, Weight), {}
        kind = replace(whole, shape=(whole.shape[0] // counts.get(name, 1), *whole.shape[1:]))
        for suffix, part in kind.parts.items():
            start = artifact.span(entries[name + suffix]["member"])[0] + int(bank or 0) * part.bytes
            artifact.read_into(memoryview(data := bytearray(part.bytes)), start)
            arrays[suffix] = unpack(data, part)
        return join_parts(arrays, kind)

    return replace(graph, constants=graph.constants | banks), read


def _advance(walks: list[Walk], node: Node) -> None:
    total = (
        [torch.stack([walk.values[node.inputs[0]] for walk in walks]).sum(0)] if isinstance(node.op, AllReduce) else []
    )
    for walk in walks:
        walk.advance(node, (lambda _: tuple(total)) if total else None)


def _logits(title: str, ranks: list[tuple[Graph, Reader]], ids: list[int]) -> torch.Tensor:
    walks, graph = [Walk(*rank, [ids]) for rank in ranks], ranks[0][0]
    with bar(title) as report:
        for node in walks[0].nodes(report):
            _advance(walks, node)
    _advance(walks, graph.nodes[-1])
    return walks[0].values[graph.result].cpu()


def verify_weights(
    artifact: Path,
    against: str,
    text: Path | None,
    tokens: int,
    device: str | None,
    revision: str | None = None,
    lora: str | None = None,
) -> Verdict:
    """The reference is the source's plain graph, since transformers would need the whole model in memory."""
    with Artifact(artifact) as opened:
        info, options, target = opened.manifest["model"], opened.manifest["options"], select_targets(opened, device)[0]
        if info["random_weights"]:
            raise BuildError(f"{artifact} has random weights. Build it without --random-weights to verify it.")
        stored = [stored_model(opened, target, rank) for rank in range(opened.manifest.get("ranks", 1))]
        ids = sample_tokens(info, Tokenizer(opened), text, tokens)
        source = read_source(against, options.get("max_context"), False, revision, lora)
        if source.info["vocabulary"] != info["vocabulary"]:
            raise BuildError(f"{against} and {artifact} have different vocabularies. Name the artifact's own model.")
        assert source.tensors
        expected = _logits("Evaluating the source model", [(source.graph, source.tensors.read)], ids)
        found = _logits("Evaluating the stored weights", stored, ids)
    quantized = any(isinstance(kind, Weight) and kind.quantization for kind in source.graph.types.values())
    limit = kl_limit(target["backend"], options, quantized)
    return Verdict(target["name"], EXECUTED, limit, {"stored weights": agreement(expected, found)})
