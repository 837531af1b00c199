"""The rewrites for latent attention and for experts, before against after."""

import pytest
from graphs import Sketch, outline

from tscompile.ir.ops import Activation, Add, Banked, DecoupledAttention, Mix, Multiply, Norm, Route
from tscompile.ir.types import Cache
from tscompile.passes.fusion import fuse
from tscompile.passes.latents import absorb_latents, page_latents
from tscompile.passes.merge import merge_linears
from tscompile.passes.single import mix_in_products, repeat_norms
from tscompile.targets import TARGETS

GPU, CPU = TARGETS["h100"], TARGETS["x86-64-avx2"]


def latent_attention(heads=3, latent=128, size=32):
    s = Sketch()
    c, q, rotated_q, rotated_k = (s.linear(s.x, width) for width in (latent, heads * size, heads * 8, 8))
    k, v = s.linear(c, heads * size), s.linear(c, heads * size)
    return s, s.finish(s(DecoupledAttention(heads, 0.05), q, rotated_q, k, rotated_k, v))


@pytest.mark.parametrize(
    ("target", "tokens", "ending"),
    [
        (CPU, 512, "linear cache_write cache_write banked latent_attention banked"),
        (GPU, 64, "linear cache_write cache_write banked latent_attention banked"),
        (GPU, 1024, "linear linear linear cache_write cache_write banked latent_attention banked step_attention"),
    ],
)
def test_a_token_caches_one_latent_and_one_rotated_key(target, tokens, ending):
    s, before = latent_attention()
    after = absorb_latents(page_latents(before, target), tokens)
    assert outline(after) == f"gather linear linear linear {ending}"
    assert [(kind.heads, kind.head_dim) for kind in after.types.values() if isinstance(kind, Cache)] == [
        (1, 128),
        (1, 8),
    ]
    s.assert_same(before, after)


def test_a_latent_no_wider_than_a_head_is_never_expanded():
    _, before = latent_attention(latent=32)
    assert "step_attention" not in outline(absorb_latents(page_latents(before, GPU), 4096))


def experts():
    s = Sketch()
    x = s.linear(s.x, 32)
    normed = s(Norm(32, 1e-6), x, s.weight(32))
    choices, shares = s.emit(Route(experts=5, picks=2, scoring="softmax"), s.linear(normed, 5))
    project = Banked((64,), banks=5, slots=2)
    gate, up = (s(project, normed, s.weight(160, 32), choices) for _ in range(2))
    down = s(project, s(Multiply(), s(Activation("silu"), gate), up), s.weight(160, 32), choices)
    return s, s.finish(s(Add(), x, s(Mix(), down, shares)))


@pytest.mark.parametrize(
    ("target", "tokens", "kernels"),
    [
        (GPU, 1, "norm+linear route norm+banked+unzip+activation+multiply banked+add"),
        (CPU, 1, "norm+linear route norm+banked+unzip+activation+multiply banked mix+add"),
        (GPU, 16, "norm linear route banked+unzip+activation+multiply banked mix+add"),
    ],
)
def test_the_launches_of_a_layer_of_experts(target, tokens, kernels):
    s, before = experts()
    after = fuse(repeat_norms(mix_in_products(merge_linears(before), target, tokens), tokens), tokens, None)
    assert outline(after) == f"gather linear {kernels}"
    s.assert_same(before, after)
