"""From a checkpoint to a plain graph, with its tensors and its text settings."""

import math
import os
from dataclasses import dataclass

from tscompile.checkpoint.config import Config, read_config
from tscompile.checkpoint.lora import Merged
from tscompile.checkpoint.source import ADAPTER_FILES, MODEL_FILES, Location, locate
from tscompile.checkpoint.tensors import Safetensors, Tensors
from tscompile.checkpoint.text import read_text
from tscompile.errors import BuildError
from tscompile.families import Architecture, read_model
from tscompile.ir.graph import Graph
from tscompile.ir.types import Tensor, Weight
from tscompile.quant.stored import unpack
from tscompile.quant.stored_settings import read_settings
from tsrun.schema import ModelInfo

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Source:
    """A model as the front end hands it over. It has no tensors when its weights are to be random."""

    info: ModelInfo
    graph: Graph
    tensors: Tensors | None
    tokenizer: bytes | None
    locations: dict[str, Location]  # of the model, and of its adapter and draft
    head: Graph | None = None  # its own layer for multi-token prediction


def open_tensors(location: Location, config: Config) -> Tensors | None:
    files = location.tensors() if location.weights else None
    if isinstance(files, Safetensors):
        return unpack(files, config, location.folder)
    for name in ("quantization_config", "compression_config") if files else ():
        if config.get(name):
            config.refuse(name, "a quantized checkpoint is built from its safetensors weights. Give those")
    return files


def _read_export(location: Location, max_context: int | None, lora: PathLike | None) -> tuple[Config, Architecture]:
    from tscompile.onnx import read_onnx
    from tscompile.onnx.files import read_export_config

    if lora:
        raise BuildError("--lora cannot be merged into an ONNX export. Build from the model's original weights.")
    config = read_export_config(location.folder)
    return config, read_onnx(location, config, max_context)


def _read_family(
    location: Location, max_context: int | None, lora: PathLike | None, head: bool
) -> tuple[Config, Architecture]:
    config = read_config(location.folder)
    tensors = open_tensors(location, config)
    if not tensors and (settings := read_settings(config, location.folder)):  # a tool's own file may have them
        config.values = {**config.values, "quantization_config": settings.values}
    if tensors and lora:
        adapter = locate(lora, usual=ADAPTER_FILES)
        tensors = Merged(tensors, adapter, tied=config.flag("tie_word_embeddings", True))
        if tensors.unties:
            config.values = {**config.values, "tie_word_embeddings": False}
    return config, read_model(config, tensors, max_context, head)


def read_source(
    model: PathLike,
    max_context: int | None,
    random_weights: bool,
    revision: str | None = None,
    lora: PathLike | None = None,
    head: bool = False,
) -> Source:
    if lora and random_weights:
        raise BuildError("--lora needs the model's weights. Leave out --random-weights.")
    location = locate(model, revision, () if random_weights else MODEL_FILES)
    if location.onnx:
        config, architecture = _read_export(location, max_context, lora)
    else:
        config, architecture = _read_family(location, max_context, lora, head)
    graph = architecture.graph
    vocabulary = graph.type(graph.result, Tensor).width
    text = read_text(location.folder, config, vocabulary)
    info: ModelInfo = {
        "name": location.name,
        "family": architecture.family,
        "parameters": sum(math.prod(graph.type(weight, Weight).shape) for weight in graph.constants),
        "vocabulary": vocabulary,
        "sampled_vocabulary": text.sampled_vocabulary,
        "max_context": architecture.max_context,
        "eos_ids": text.eos_ids,
        "sampling": text.sampling,
        "chat": text.chat,
        "random_weights": random_weights,
    }
    locations = {"model": location} | ({"lora": locate(lora, usual=ADAPTER_FILES)} if lora else {})
    return Source(info, graph, architecture.tensors, text.tokenizer, locations, architecture.head)
