"""Draft heads: one more layer, which guesses from the model's hidden state and the token that followed it."""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from tscompile.families.blocks import Network
from tscompile.families.decoder import Decoder
from tscompile.ir.constants import Stored
from tscompile.ir.ops import Add, Gather, Keep, Linear, Recall
from tscompile.ir.quantized import TORCH_DTYPES, Data, as_float
from tscompile.ir.types import DType, Hidden, Weight

TRAINED_HEAD = "tscompile_draft_head"  # the model_type that `tscompile draft` writes
COPIES = r"\.(embed_tokens|emb\.tok_emb|(shared_head\.)?head)\..*"  # of the model's embedding and last matrix


class HeadNames(NamedTuple):
    prefix: str
    embedding_norm: str = "pre_fc_norm_embedding"
    hidden_norm: str = "pre_fc_norm_hidden"
    projection: str = "fc"
    layer: str = ".layers.0"
    norm: str = "norm"


def _half(side: int, kind: Weight, data: Data) -> torch.Tensor:
    return as_float(data).chunk(2, 1)[side].to(TORCH_DTYPES[kind.dtype])


def stand_in(net: Network, vocabulary: int, width: int, dtype: DType) -> str:
    """For the model's embedding or last matrix, which the build puts in its place."""
    return net.constant(Stored("the model's"), Weight((vocabulary, width), dtype))


def head(decoder: Decoder, names: HeadNames, layer: int) -> str:
    """Its logits."""
    net, width, stem = decoder.net, decoder.hidden, f"{names.prefix}."
    projection = f"{stem}{names.projection}.weight"
    half = Weight((width, width), net.claim(projection, (width, 2 * width)).dtype)
    vocabulary = net.config.integer("vocab_size", decoder.vocabulary)
    embedding, last = (stand_in(net, vocabulary, width, half.dtype) for _ in range(2))
    embedded = decoder.norm(net(Gather(), embedding, "tokens"), stem + names.embedding_norm)
    hidden = decoder.norm(net.emit(Recall(Hidden.of(width)), "slots")[0], stem + names.hidden_norm)
    parts = (
        net(
            Linear((width,)),
            x,
            net.constant(net.derive(projection, f"[{side}]", half, partial(_half, side, half)), half),
        )
        for side, x in enumerate((embedded, hidden))
    )
    x = Decoder.layer(decoder, net(Add(), *parts), names.prefix + names.layer, layer)
    x = decoder.norm(net(Gather(), x, "outputs"), stem + names.norm)
    net(Keep(Hidden.of(width)), x, "sinks")
    return net(Linear((vocabulary,)), x, last)


def offer(net: Network, make: Callable[[], str], prefix: str, sign: str, tensors: str) -> None:
    """A checkpoint's first layer for multi-token prediction makes every guess, if it has the module `sign`.

    `tensors` matches all such layers. With no tensors to look at, the configuration is believed.
    """
    what = "multi-token prediction"

    def build() -> str:
        logits = make()
        net.skip(re.escape(prefix) + COPIES, None)
        net.skip(tensors, f"further layers for {what}")
        return logits

    declared = any(map(net.config.get, ("num_nextn_predict_layers", "mtp_num_hidden_layers")))
    if net.wants_head and (f"{prefix}.{sign}.weight" in net.tensors if net.tensors else declared):
        net.build_head = build
    else:
        net.skip(tensors, what)


def offer_head(decoder: Decoder, names: HeadNames, layer: int, tensors: str) -> None:
    offer(decoder.net, partial(head, decoder, names, layer), names.prefix, names.norm, tensors)


def trained_head(net: Network) -> str:
    return head(Decoder(net=net, vocabulary=0, inner=0, positions=0), HeadNames("head"), 0)
