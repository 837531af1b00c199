"""A draft head in torch, as `families/heads.py` compiles it, unrolled as it runs when it guesses."""

from typing import Any

import torch
from torch import Tensor, nn

from tscompile.families.heads import TRAINED_HEAD

HEAD_DIM, GROUP = 64, 4
ROPE_THETA, EPSILON = 1e5, 1e-6


def _rotate(x: Tensor, positions: Tensor) -> Tensor:
    """Of [heads, rows, HEAD_DIM]."""
    angles = positions[:, None] * ROPE_THETA ** -(torch.arange(0, HEAD_DIM, 2, device=x.device) / HEAD_DIM)
    first, second = x.float().chunk(2, -1)
    return torch.cat([first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1)


class Head(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width, self.kv_heads = width, max(1, round(width / HEAD_DIM / GROUP))
        self.heads, self.inner = self.kv_heads * GROUP, 2 * width
        queries, keys = self.heads * HEAD_DIM, self.kv_heads * HEAD_DIM
        norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "input_layernorm", "post_attention_layernorm", "norm")
        shapes = {"fc": (2 * width, width), "q": (width, queries), "k": (width, keys), "v": (width, keys)}
        shapes |= {"o": (queries, width), "gate": (width, self.inner), "up": (width, self.inner)}
        shapes |= {"down": (self.inner, width)}
        self.parts = nn.ModuleDict(
            {name: nn.RMSNorm(width, EPSILON) for name in norms}
            | {name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()}
        )

    def _enter(self, embedded: Tensor, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The layer's input, keys and values."""
        part = self.parts
        both = [part["pre_fc_norm_embedding"](embedded.float()), part["pre_fc_norm_hidden"](hidden.float())]
        x = part["fc"](torch.cat(both, -1)).float()
        k, v = (self._project(x, name) for name in "kv")
        return x, _rotate(k, positions), v

    def _project(self, x: Tensor, name: str) -> Tensor:
        projected: Tensor = self.parts[name](self.parts["input_layernorm"](x))
        return torch.unflatten(projected, -1, (-1, HEAD_DIM)).transpose(0, 1).float()

    def forward(self, embedded: Tensor, hidden: Tensor, starts: Tensor, depth: int) -> list[Tensor]:
        """The last hidden state of `depth` guesses in a row from each of the positions `starts`.

        Row p of `embedded` is that of token p + 1. A guess sees the text up to its start, and its own earlier guesses.
        """
        part, positions = self.parts, torch.arange(len(hidden), device=hidden.device)
        results: list[Tensor] = []
        x, keys, values = self._enter(embedded, hidden, positions)
        x, visible = x[starts], positions <= starts[:, None]
        for ahead in range(depth):
            if ahead:
                x, k, v = self._enter(
                    embedded[(starts + ahead).clamp_max(len(hidden) - 1)], results[-1], starts + ahead
                )
                keys, values = torch.cat([keys, k], 1), torch.cat([values, v], 1)
                visible = torch.cat([visible, starts == starts[:, None]], 1)
            q = _rotate(self._project(x, "q"), starts + ahead)
            mixed = nn.functional.scaled_dot_product_attention(
                q[None], keys[None], values[None], visible, enable_gqa=True
            )
            x = x + part["o"](mixed[0].transpose(0, 1).flatten(1))
            normed = part["post_attention_layernorm"](x)
            x = x + part["down"](nn.functional.silu(part["gate"](normed)) * part["up"](normed))
            results.append(part["norm"](x))
        return results

    def tensors(self) -> dict[str, Tensor]:
        places = {name: f"layers.0.self_attn.{name}_proj" for name in "qkvo"}
        places |= {name: f"layers.0.mlp.{name}_proj" for name in ("gate", "up", "down")}
        places |= {name: f"layers.0.{name}" for name in self.parts if name.endswith("layernorm")}
        return {
            f"head.{places.get(name, name)}.weight": part.get_parameter("weight").detach().to("cpu", torch.bfloat16)
            for name, part in self.parts.items()
        }

    def config(self) -> dict[str, Any]:
        return {
            **{"model_type": TRAINED_HEAD, "dtype": "bfloat16", "hidden_size": self.width, "head_dim": HEAD_DIM},
            **{"num_attention_heads": self.heads, "num_key_value_heads": self.kv_heads},
            **{"intermediate_size": self.inner, "rope_theta": ROPE_THETA, "rms_norm_eps": EPSILON},
        }
