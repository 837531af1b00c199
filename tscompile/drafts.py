"""`--draft`: a second, small graph in the artifact, which shares the model's pages and guesses its next tokens."""

import json
import math
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from typing import Any

from tscompile import passes
from tscompile.checkpoint.config import read_config
from tscompile.checkpoint.source import MODEL_FILES, locate
from tscompile.codegen.backend import Backend
from tscompile.errors import BuildError
from tscompile.families.blocks import Network
from tscompile.families.heads import TRAINED_HEAD, trained_head
from tscompile.frontend import PathLike, Source, open_tensors, read_source
from tscompile.ir.compressed import Compressed
from tscompile.ir.constants import Stored
from tscompile.ir.graph import Graph, MemoryPlan
from tscompile.ir.ops import Banked, Product, expect
from tscompile.ir.quantized import Data
from tscompile.ir.recurrent import GatedDelta
from tscompile.ir.streams import HyperConnection
from tscompile.ir.types import ITEM_BYTES, Cache, Hidden, Weight, round_up
from tscompile.passes.hidden import keep_hidden, keep_streams, page_hidden
from tscompile.passes.states import fit_states
from tscompile.quant.options import Lossy, Prepared
from tscompile.quant.store import Store
from tscompile.targets import Target
from tsrun.schema import Bucket, DraftEntry

NO_DRAFT = "none"
PREFIX = "draft."  # of its weights' regions and of its tensors' names


def _ends(graph: Graph) -> tuple[str, str]:
    """The embedding, and the matrix that gives the logits."""
    last = next(node for node in reversed(graph.nodes) if isinstance(node.op, Product))
    return graph.readers["tokens"][0].inputs[0], last.inputs[1]


def _is_head(graph: Graph) -> bool:
    return any(isinstance(kind, Hidden) for kind in graph.types.values())


def _tokens(source: Source) -> tuple[int, Any]:
    return source.info["sampled_vocabulary"], source.tokenizer and json.loads(source.tokenizer)["model"].get("vocab")


def read_draft(choice: PathLike | None, model: Source) -> Source | None:
    """With no choice, the draft is the checkpoint's own layer for multi-token prediction, if it has one."""
    if choice is None or choice == NO_DRAFT:
        info = model.info | {"name": "multi-token prediction"}
        return replace(model, info=info, graph=model.head) if model.head else None
    random_weights = model.info["random_weights"]
    location = locate(choice, None, () if random_weights else MODEL_FILES)
    if not location.onnx and (config := read_config(location.folder)).get("model_type") == TRAINED_HEAD:
        net = Network(config, open_tensors(location, config), None)
        graph = net.finish(trained_head(net))
        net.check_all_tensors_used()
        if len({g.type(_ends(g)[0], Weight).shape for g in (graph, model.graph)}) > 1:
            raise BuildError(
                f"the draft head {choice} was trained for {config.get('trained_for')}, whose sizes are not this "
                "model's. Train one for it with `tscompile draft`."
            )
        draft = replace(
            model, info=model.info | {"name": location.name}, graph=graph, tensors=net.tensors and net.derived
        )
    else:
        draft = read_source(choice, None, random_weights)
        if _tokens(draft) != _tokens(model):
            raise BuildError(f"the draft {choice} does not have the model's tokenizer. Choose one of the same family.")
        if any(isinstance(node.op, GatedDelta | Compressed) for node in draft.graph.nodes):
            raise BuildError(f"the draft {choice} has layers with a state, which a draft cannot have. Choose another.")
    model.locations["draft"] = location
    return draft


def serving(model: Source, draft: Source | None) -> Source:
    """The model as its draft needs it. It precedes calibration, which would otherwise rescale the hidden state."""
    if not (draft and _is_head(draft.graph)):
        return model
    has_streams = any(isinstance(node.op, HyperConnection) for node in draft.graph.nodes)
    return replace(model, graph=(keep_streams if has_streams else keep_hidden)(model.graph))


def _prefixed(constant: Any) -> Any:
    if isinstance(constant, Stored):
        return replace(constant, name=PREFIX + constant.name)
    if is_dataclass(constant) and not isinstance(constant, type):
        return replace(constant, **{item.name: _prefixed(getattr(constant, item.name)) for item in fields(constant)})
    return tuple(map(_prefixed, constant)) if isinstance(constant, tuple) else constant


def _caches(graph: Graph) -> dict[str, Cache]:
    return {
        name: kind for name, kind in graph.types.items() if isinstance(kind, Cache) and not isinstance(kind, Hidden)
    }


def _matrix_bytes(graph: Graph) -> float:
    """What a step of one token reads, roughly."""
    return sum(
        graph.type(node.inputs[1], Weight).bytes
        * (node.op.slots / node.op.banks / (node.op.ranks or 1) if isinstance(node.op, Banked) else 1)
        for node in graph.nodes
        if isinstance(node.op, Product)
    )


@dataclass(frozen=True)
class Draft:
    source: Source
    graph: Graph
    sharding: passes.Pass | None


def with_draft(model: Prepared, draft: Source, lossy: Lossy, store: Store, progress: bool) -> tuple[Prepared, Draft]:
    """The draft takes the model's `--quant`. The model's reader comes to supply the tensors of both."""
    head, quantized = (
        _is_head(draft.graph),
        any(getattr(kind, "quantization", None) for kind in draft.graph.types.values()),
    )
    own = Lossy(None if quantized else lossy.quant, calibrate=lossy.calibrate and not head).apply(
        draft, store, progress
    )

    def read(name: str) -> Data:
        return own.read(name.removeprefix(PREFIX)) if name.startswith(PREFIX) else model.read(name)

    graph, sharding = own.graph, model.sharding and partial(model.sharding, loads=None)
    if head and sharding:  # a weight's format decides where it is cut
        ends = zip(_ends(graph), _ends(model.graph), strict=True)
        graph = replace(graph, types=graph.types | {ours: model.graph.types[theirs] for ours, theirs in ends})
    return replace(model, read=read), Draft(draft, graph, sharding)


class DraftCompilation:
    """One target's code for a draft. A page holds the hidden states, the model's caches, and then the draft's."""

    def __init__(self, draft: Draft, model: Graph, target: Target) -> None:
        self._info, self._model = draft.source.info, page_hidden(model, target)
        graph = page_hidden(passes.run(draft.graph, passes.target_passes(target, None, draft.sharding)), target)
        shared = dict(zip(_ends(graph), _ends(model), strict=True)) if _is_head(graph) else {}
        own = {name: PREFIX + name for name in graph.constants if name not in shared}
        names = own | shared
        self._graph = Graph(
            tuple(node.renamed(names) for node in graph.nodes),
            {names.get(name, name): kind for name, kind in graph.types.items() if name not in shared}
            | {name: model.types[name] for name in shared.values()},
            {new: _prefixed(graph.constants[old]) for old, new in own.items()}
            | {name: model.constants[name] for name in shared.values()},
            graph.result,
        )
        self._buckets: dict[int, Bucket] = {}

    def _in_shared_pages(self, graph: Graph, earlier: list[Cache]) -> Graph:
        hidden = sum(kind.page_bytes for kind in self._model.types.values() if isinstance(kind, Hidden))
        page, offset = (
            dict.fromkeys(expect(graph.memory, MemoryPlan).page, 0),
            hidden + sum(k.page_bytes for k in earlier),
        )
        for name, kind in _caches(graph).items():
            page[name] = offset
            offset += kind.page_bytes
        caches = [*_caches(self._model).values(), *_caches(self._graph).values()]
        row = math.lcm(*(kind.depth * ITEM_BYTES[kind.dtype] for kind in caches))  # tensor maps count pages in rows
        size, states = fit_states(self._model, round_up(hidden + sum(kind.page_bytes for kind in caches), row))
        return replace(
            graph, memory=replace(expect(graph.memory, MemoryPlan), page=page, page_bytes=size, state_pages=states)
        )

    def add_bucket(
        self, backend: Backend, tokens: int, rewrites: list[passes.Pass], observe: passes.Observer | None
    ) -> Graph:
        """Gives the model's graph for the bucket, in its part of the pages."""
        graph = self._in_shared_pages(passes.run(self._graph, rewrites), list(_caches(self._model).values()))
        self._buckets[tokens] = backend.lower(graph, tokens)
        return self._in_shared_pages(passes.run(self._model, rewrites, observe), [])

    @property
    def with_model(self) -> Graph:
        """A graph in which to look up the weights of both, and the nodes that read them."""
        ours, model = self._graph, self._model
        return Graph(model.nodes + ours.nodes, ours.types | model.types, model.constants | ours.constants, model.result)

    @property
    def entry(self) -> DraftEntry:
        return {
            "name": self._info["name"],
            "reads_hidden": _is_head(self._graph),
            "vocabulary": self._info["vocabulary"],
            "max_context": self._info["max_context"],
            "cost": round(_matrix_bytes(self._graph) / _matrix_bytes(self._model), 3),
            "buckets": list(self._buckets.values()),
        }
