"""The pieces that families are written with."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from tscompile.checkpoint.config import Config
from tscompile.checkpoint.renamed import Renamed
from tscompile.checkpoint.tensors import Derived, Tensors
from tscompile.errors import BuildError, CheckpointError
from tscompile.ir import ops
from tscompile.ir.constants import Literal, Stored
from tscompile.ir.graph import Builder
from tscompile.ir.quantized import Data, as_float, rearrange_rows
from tscompile.ir.types import DType, Weight
from tscompile.quant.assumed import assumed_formats
from tscompile.quant.stored_settings import read_settings

log = logging.getLogger("tscompile")

ACTIVATIONS: dict[str, ops.ActivationKind] = {
    **{"silu": "silu", "swish": "silu", "relu": "relu", "gelu": "gelu"},
    **{"gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"},
}
CONFIG_DTYPES: dict[str, DType] = {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}
# Buffers that older versions of transformers saved. They follow from the configuration.
DERIVED = re.compile(r".*\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias)")
MOST_LAYERS, LARGEST_HEAD = 1024, 256


class Network(Builder):
    """A graph builder that takes its weights from a checkpoint, by name."""

    def __init__(self, config: Config, tensors: Tensors | None, max_context: int | None) -> None:
        super().__init__()
        self.config, self.tensors = config, tensors
        self.derived = Derived(tensors)  # what the graph reads
        self.asked_context, self.max_context = max_context, 0
        self._formats = assumed_formats(None if tensors else read_settings(config))
        self.wants_head = False  # a draft head, if the checkpoint has one. A family then sets `build_head`.
        self.build_head: Callable[[], str] | None = None
        self._claimed: set[str] = set()
        self._reordered: dict[tuple[str, tuple[int, ...]], str] = {}

    def limit_context(self, most: int, default: int | None = None) -> None:
        if (self.asked_context or 0) > most:
            raise BuildError(f"--max-context is {self.asked_context}, and this model allows {most}. Ask for less.")
        self.max_context = self.asked_context or default or most

    def layers(self, setting: str, default: int) -> range:
        if (count := self.config.integer(setting, default)) > MOST_LAYERS:
            self.config.refuse(setting, f"tscompile compiles at most {MOST_LAYERS} layers")
        return range(count)

    def prefix(self, *prefixes: str) -> str:
        """The first that the checkpoint uses. One that was saved without its head has no prefix on its names."""
        names = self.tensors.names if self.tensors else prefixes
        return next((prefix for prefix in prefixes if any(name.startswith(prefix) for name in names)), "")

    def rename(self, rules: dict[str, str]) -> None:
        """From here on, the checkpoint's tensors go by the names that the rules give them."""
        if self.tensors:
            self.tensors = Renamed(self.tensors, rules)
            self.derived = Derived(self.tensors)

    def skip(self, pattern: str, what: str | None) -> None:
        """Says so, unless `what` is None."""
        names = {name for name in (self.tensors.names if self.tensors else []) if re.fullmatch(pattern, name)}
        if what and (skipped := names - self._claimed):
            log.warning(f"Skipped {len(skipped)} tensors of {what}.")
        self._claimed |= names

    def claim(self, name: str, shape: tuple[int, ...]) -> Weight:
        self._claimed.add(name)
        if self.tensors:
            return self.tensors.type(name, shape)
        setting = "dtype" if self.config.get("dtype") else "torch_dtype"
        is_matrix = len(shape) == 2 and name.endswith(".weight")
        format = self._formats(name.removesuffix(".weight"), shape[1]) if is_matrix else None
        return Weight(shape, self.config.choice(setting, CONFIG_DTYPES, "float32"), quantization=format)

    def weight(self, name: str, *shape: int, transposed: bool = False) -> str:
        kind = self.claim(name, shape[::-1] if transposed else shape)
        return self.constant(Stored(name, transposed), replace(kind, shape=shape))

    def derive(self, name: str, suffix: str, kind: Weight, function: Callable[[Data], Data]) -> Stored:
        self.derived.add(name + suffix, kind, lambda: function(self.derived.read(name)))
        return Stored(name + suffix)

    def column_order(self, matrix: str) -> tuple[int, ...] | None:
        return self.derived.column_order(matrix) if self.tensors else None

    def rearranged(self, name: str, shape: tuple[int, ...], kind: Weight, function: Callable[[Data], Data]) -> str:
        """A weight of type `kind` that `function` makes from a stored tensor of `shape`."""
        self.claim(name, shape)
        return self.constant(self.derive(name, " rearranged", kind, function), kind)

    def numbers(self, name: str, shape: tuple[int, int], below: int) -> str:
        """A table of whole numbers, as f32. It is read now, so that a wrong one is refused before any long work."""
        self._claimed.add(name)
        if self.tensors:
            values = as_float(self.tensors.read(name)) if name in self.tensors else torch.empty(0)
            if values.shape != shape or not ((values >= 0) & (values < below) & (values % 1 == 0)).all():
                raise CheckpointError(
                    f"config.json calls for {name} of shape {list(shape)}, with whole numbers from 0 to {below - 1}, "
                    "and the checkpoint has no such tensor. Check that they match."
                )
        kind = Weight(shape, "f32")
        return self.constant(self.derive(name, " as f32", kind, as_float), kind)

    def _in_order_of(self, x: str, matrix: str) -> str:
        if not (order := self.column_order(matrix)):
            return x
        if (x, order) not in self._reordered:
            columns = self.constant(Literal(order), Weight((len(order),), "f32"))
            self._reordered[x, order] = self(ops.TakeColumns(), x, columns)
        return self._reordered[x, order]

    def linears(self, x: str, name: str, widths: tuple[int, ...], bias: bool, transposed: bool) -> tuple[str, ...]:
        weight = self.weight(f"{name}.weight", sum(widths), self.width(x), transposed=transposed)
        x = self._in_order_of(x, f"{name}.weight")
        return self.emit(ops.Linear(widths), x, weight, *([self.weight(f"{name}.bias", sum(widths))] if bias else []))

    def split_linear(self, x: str, name: str, widths: list[int], repeats: int = 1, bias: bool = False) -> list[str]:
        """A projection for each run of a stored matrix's rows, so that passes may reorder and merge them freely.

        The pattern of runs may repeat, as it does when each head has its own.
        """
        shapes = {f"{name}.weight": (self.width(x),)} | ({f"{name}.bias": ()} if bias else {})
        kinds = {tensor: self.claim(tensor, (repeats * sum(widths), *rest)) for tensor, rest in shapes.items()}
        x = self._in_order_of(x, f"{name}.weight")

        def project(start: int, width: int) -> str:
            def take(rows: torch.Tensor) -> torch.Tensor:
                return torch.unflatten(rows, 0, (repeats, -1))[:, start : start + width].flatten(0, 1)

            suffix, height = f"[{start}:{start + width}]", repeats * width
            parts = {key: replace(kind, shape=(height, *shapes[key])) for key, kind in kinds.items()}
            weights = (
                self.constant(self.derive(key, suffix, part, partial(rearrange_rows, take)), part)
                for key, part in parts.items()
            )
            return self(ops.Linear((height,)), x, *weights)

        return [project(sum(widths[:index]), width) for index, width in enumerate(widths)]

    def linear(self, x: str, name: str, width: int, bias: bool, transposed: bool = False) -> str:
        return self.linears(x, name, (width,), bias, transposed)[0]

    def rms_norm(self, x: str, name: str, epsilon: float, span: int | None = None, plus_one: bool = False) -> str:
        """With `plus_one`, the gain is one more than the stored weight. That sum needs f32."""
        span, name = span or self.width(x), f"{name}.weight"
        if not plus_one:
            return self(ops.Norm(span, epsilon), x, self.weight(name, span))
        kind = replace(self.claim(name, (span,)), dtype="f32")
        gain = self.derive(name, "+1", kind, lambda stored: as_float(stored) + 1)
        return self(ops.Norm(span, epsilon), x, self.constant(gain, kind))

    def layer_norm(self, x: str, name: str, epsilon: float) -> str:
        weights = (self.weight(f"{name}.{part}", self.width(x)) for part in ("weight", "bias"))
        return self(ops.Norm(self.width(x), epsilon, centred=True), x, *weights)

    def check_head(self, head_dim: int) -> int:
        if head_dim > LARGEST_HEAD:
            raise CheckpointError(f"the model's heads have {head_dim} dimensions; kernels take {LARGEST_HEAD}.")
        return head_dim

    def attention(self, q: str, k: str, v: str, op: ops.Attention) -> str:
        self.check_head(op.head_dim)
        if (group := self.width(q) // self.width(k)) > 1:
            k, v = (self(ops.RepeatHeads(op.head_dim, group), x) for x in (k, v))
        return self(op, q, k, v)

    def head(self, x: str, embedding: str, tied: bool) -> str:
        """Logits. A tied checkpoint may store its head too, if the two are equal."""
        head = self.prefix("lm_head", "language_model.lm_head") or "lm_head"
        name, table = f"{head}.weight", ops.expect(self.types[embedding], Weight)
        if not tied:
            return self.linear(x, head, table.shape[0], bias=False)
        if self.tensors and name in self.tensors:
            self._claimed.add(name)
            twin = ops.expect(self.constants[embedding], Stored).name
            if self.tensors.type(name, table.shape) != table or not torch.equal(
                *(as_float(self.tensors.read(key)) for key in (name, twin))
            ):
                raise CheckpointError(
                    f"config.json ties {name} to {twin}, but the checkpoint stores different values for them. "
                    "Set tie_word_embeddings to false to use both."
                )
        return self(ops.Linear(table.shape[:1]), x, embedding)

    def check_all_tensors_used(self) -> None:
        names = self.tensors.names if self.tensors else []
        if extra := [name for name in names if name not in self._claimed and not DERIVED.fullmatch(name)]:
            raise CheckpointError(
                f"the checkpoint has {len(extra)} tensors that the model in config.json does not use, such as "
                f"{', '.join(extra[:3])}. Check that the two match."
            )
