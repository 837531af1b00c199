"""`tscompile draft`: trains a draft head to say what the model would say, along a user's transcripts."""

import json
import math
import random
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tscompile.errors import BuildError
from tscompile.families.heads import TRAINED_HEAD
from tscompile.frontend import PathLike, read_source
from tscompile.ir.ops import expect
from tscompile.outputs import replacing
from tscompile.passes.hidden import keep_hidden
from tscompile.progress import bar
from tscompile.quant.samples import device
from tscompile.quant.store import Store
from tscompile.source_model import load_reference
from tscompile.training.head import Head
from tscompile.training.traces import Transcript, read_transcripts
from tsrun.devices import processor

DEPTH = 3  # guesses in a row that are trained and scored
HELD_OUT = 0.1
ROWS = 192  # starts in one update
LEARNING_RATE = 1.5  # over the width
STATE_WEIGHT = 1.0  # of the loss on the hidden state, beside that on the distribution


@dataclass(frozen=True)
class Trained:
    path: Path
    transcripts: int
    held_out: int
    held_out_tokens: int
    acceptance: list[float]  # on held-out replies: the share of starts whose first 1, 2, ... guesses were all right


def _arithmetic() -> torch.dtype:
    """On a processor with no instructions for bf16, torch multiplies it several times slower than f32."""
    native = device().type == "cuda" or any("bf16" in feature for feature in processor.identify().features)
    return torch.bfloat16 if native else torch.float32


class _Products(TorchFunctionMode):
    """Multiplies in `dtype`. One matrix is converted at a time, so the model takes no more memory."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and not kwargs and args[0].dtype == torch.bfloat16:
            return func(*(x if x is None else x.to(self._dtype) for x in args)).bfloat16()
        return func(*args, **kwargs or {})


class _Trainer:
    def __init__(self, model: Any, store: Store, transcripts: list[Transcript], progress: bool) -> None:
        self._store, self._transcripts = store, transcripts
        self._embedding, self._dtype = model.get_input_embeddings().weight, _arithmetic()
        self._last = model.get_output_embeddings().weight.to(self._dtype)
        with bar("Reading the transcripts", progress) as report, torch.no_grad(), _Products(self._dtype):
            for index, (tokens, replies) in enumerate(transcripts):
                ids = torch.tensor([tokens[: replies[-1].stop]], device=device())
                store[str(index)] = model.get_decoder()(ids, use_cache=False).last_hidden_state[0].cpu()
                report(index + 1, len(transcripts))
        self.head = Head(self._last.shape[1]).to(device())
        sample = expect(store["0"], Tensor).float()
        self.head.parts["norm"].get_parameter("weight").data.copy_(sample.square().mean(0).sqrt())

    def batches(self, indices: range) -> list[tuple[int, list[tuple[int, int]]]]:
        """Each is a transcript, and starts with the ends of their replies. A start at p guesses token p + 2."""
        found = []
        for index in indices:
            starts = [(at - 1, reply.stop) for reply in self._transcripts[index].replies for at in reply[:-1]]
            parts = math.ceil(len(starts) / ROWS)
            found += [(index, starts[part::parts]) for part in range(parts)]
        return found

    def guesses(
        self, index: int, pairs: list[tuple[int, int]]
    ) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor, Tensor]]:
        """For each depth: the head's states and logits, the model's, and which starts are still within their reply."""
        hidden = expect(self._store[str(index)], Tensor).to(device(), self._dtype)
        starts, stops = torch.tensor(pairs, device=device()).T
        embedded = self._embedding[self._transcripts[index].tokens[1 : len(hidden)]].to(self._dtype)
        with torch.autocast(device().type, torch.bfloat16, enabled=self._dtype == torch.bfloat16):
            states = self.head(embedded, hidden[:-1], starts, DEPTH)
        for ahead, state in enumerate(states, 1):
            wanted = hidden[(starts + ahead).clamp_max(len(hidden) - 1)]
            logits, own = (functional.linear(x.to(self._dtype), self._last).float() for x in (state, wanted))
            yield state, logits, wanted.float(), own, starts + ahead + 1 < stops

    def train(self, indices: range, epochs: int, progress: bool) -> None:
        batches, rng = self.batches(indices), random.Random(0)
        order = [batch for _ in range(epochs) for batch in rng.sample(batches, len(batches))]
        rate = LEARNING_RATE / max(self.head.width, 512)
        optimiser = torch.optim.AdamW(self.head.parameters(), rate, (0.9, 0.95), weight_decay=0.1, fused=True)
        with bar("Training", progress) as report:
            for done, batch in enumerate(order):
                optimiser.param_groups[0]["lr"] = rate * min((done + 1) / 20, 1 - done / len(order))
                loss = torch.zeros((), device=device())
                for state, logits, wanted, own, live in self.guesses(*batch):
                    distance = (state - wanted).square().mean(-1) / wanted.square().mean(-1)
                    losses = (
                        functional.cross_entropy(logits, own.softmax(-1), reduction="none") + STATE_WEIGHT * distance
                    )
                    loss = loss + (losses * live).mean()
                if not loss.isfinite():
                    raise BuildError("training reached NaN or infinity. Check the model with `tscompile verify`.")
                torch.autograd.backward(loss)
                torch.nn.utils.clip_grad_norm_(self.head.parameters(), 1.0)
                optimiser.step()
                optimiser.zero_grad()
                report(done + 1, len(order))

    @torch.no_grad()
    def score(self, indices: range) -> tuple[int, list[float]]:
        counts = torch.zeros(DEPTH, 2)
        for batch in self.batches(indices):
            right = torch.tensor(True)
            for depth, (_, logits, _, own, live) in enumerate(self.guesses(*batch)):
                right = right & (logits.argmax(-1) == own.argmax(-1)) & live
                counts[depth] += torch.stack([right.sum(), live.sum()]).cpu()
        return int(counts[0, 1]), (counts[:, 0] / counts[:, 1].clamp_min(1)).tolist()


def _check_output(folder: Path) -> Path:
    config = folder / "config.json"
    ours = config.is_file() and TRAINED_HEAD.encode() in config.read_bytes()
    if not folder.parent.is_dir() or (
        folder.exists() and not (ours or (folder.is_dir() and not any(folder.iterdir())))
    ):
        raise BuildError(f"cannot write to {folder}. Name a new or empty folder, or that of a head to replace.")
    return folder


def train_draft(
    model: PathLike,
    traces: PathLike,
    output: PathLike | None = None,
    *,
    epochs: int = 8,
    revision: str | None = None,
    progress: bool = False,
) -> Trained:
    """Writes a head that `build(draft=...)` takes. A tenth of the transcripts are held out, to score it."""
    if not (isinstance(epochs, int) and epochs >= 1):
        raise BuildError(f"epochs is {epochs!r}; give a whole number of at least 1.")
    source = read_source(model, None, False, revision)
    info, location = source.info, source.locations["model"]
    if location.onnx:
        raise BuildError("a head is trained on a model's original weights, not on an ONNX export. Give those.")
    keep_hidden(source.graph)  # refuses now what the build would refuse
    folder = _check_output(Path(output or f"{info['name'].rpartition('/')[2]}-draft"))
    transcripts = read_transcripts(Path(traces), source)
    if len(transcripts) < 2:
        raise BuildError(f"{traces} has too few different transcripts with an assistant's reply. Give two or more.")
    random.Random(0).shuffle(transcripts)
    held = math.ceil(HELD_OUT * len(transcripts))
    reference = load_reference(location, torch.bfloat16).requires_grad_(False).to(device())
    try:
        with closing(Store(folder.parent)) as store, torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            trainer = _Trainer(reference, store, transcripts, progress)
            trainer.train(range(held, len(transcripts)), epochs, progress)
            result = Trained(folder, len(transcripts) - held, held, *trainer.score(range(held)))
        about = {"vocab_size": info["vocabulary"], "max_position_embeddings": info["max_context"]}
        config = trainer.head.config() | about | {"trained_for": info["name"], "held_out_acceptance": result.acceptance}
        folder.mkdir(exist_ok=True)
        for name, data in (
            ("model.safetensors", save(trainer.head.tensors())),
            ("config.json", json.dumps(config, indent=2).encode()),
        ):
            with replacing(folder / name) as file:
                file.write(data)
    except OSError as error:
        raise BuildError(f"cannot write {folder}: {error}. Check the free space and permissions there.") from error
    return result
