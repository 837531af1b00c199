"""From a checkpoint to a plain graph, with its tensors and its text settings."""

import math
import os
from dataclasses import dataclass

from tscompile.checkpoint.config import Config, read_json
from tscompile.checkpoint.source import locate
from tscompile.checkpoint.tensors import Safetensors, Tensors
from tscompile.checkpoint.text import read_text
from tscompile.families import read_model
from tscompile.ir.graph import Graph
from tscompile.ir.types import Tensor, Weight
from tsrun.schema import ModelInfo

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Source:
    """A model as the front end hands it over. It has no tensors when its weights are to be random."""

    info: ModelInfo
    graph: Graph
    tensors: Tensors | None
    tokenizer: bytes | None


def read_source(model: PathLike, max_context: int | None, random_weights: bool) -> Source:
    folder, name = locate(model, weights=not random_weights)
    config = Config(read_json(folder / "config.json"))
    tensors = None if random_weights else Safetensors(folder)
    architecture = read_model(config, tensors, max_context)
    graph = architecture.graph
    vocabulary = graph.type(graph.result, Tensor).width
    text = read_text(folder, config, vocabulary)
    info: ModelInfo = {
        "name": name,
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
    return Source(info, graph, tensors, text.tokenizer)
