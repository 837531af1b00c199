"""Each rewrite before and after, with a near miss that it must leave alone."""

import pytest
from graphs import Sketch, outline

from tscompile.errors import BuildError
from tscompile.ir.ops import Activation, Add, Attention, Gather, Multiply, Norm, RepeatHeads, Rope
from tscompile.ir.types import Cache, Panels
from tscompile.passes.dtypes import assign_dtypes
from tscompile.passes.fusion import fuse
from tscompile.passes.kv_layout import page_kv
from tscompile.passes.merge import merge_linears
from tscompile.passes.outputs import narrow_to_outputs
from tscompile.passes.rope import pair_rope, tabulate_rope
from tscompile.passes.weight_layout import lay_out_weights
from tscompile.targets import TARGETS

ROPE = Rope(8, (1.0, 0.3, 0.1), gain=1.2)  # rotates six of a head's eight dimensions
H100, ZEN = TARGETS["h100"], TARGETS["x86-64-avx512-bf16"]


def attention(key_rope=ROPE, key_bias=True, value_heads=2, norm=False):
    s = Sketch()
    q, k, v = s.linear(s.x, 32, bias=True), s.linear(s.x, 16, key_bias), s.linear(s.x, 8 * value_heads, bias=True)
    if norm:
        q, k = (s(Norm(8, 1e-5), x, s.weight(8)) for x in (q, k))
    q, k = s(ROPE, q, "positions"), s(key_rope, k, "positions")
    k, v = s(RepeatHeads(8, 2), k), s(RepeatHeads(8, 4 // value_heads), v)
    return s, s.finish(s(Attention(8, 0.3, window=6), q, k, v))


def mlp(combine=Multiply, dtype="f32", reuse_norm=False):
    s = Sketch()
    normed = s(Norm(16, 1e-5), s.x, s.weight(16))
    gate, up = s.linear(normed, 24, dtype=dtype), s.linear(normed, 24, dtype=dtype)
    down = s.linear(s(combine(), s(Activation("silu"), gate), up), 16, dtype=dtype)
    return s, s.finish(s(Add(), normed if reuse_norm else s.x, down))


def test_qkv_become_sections_of_one_matmul():
    s, before = attention()
    after = merge_linears(before)
    assert outline(after) == "gather linear rope rope repeat_heads repeat_heads attention"
    assert after.nodes[1].op.sections == (32, 16, 16)
    s.assert_same(before, after)


def test_projections_without_a_bias_stay_apart_from_those_with_one():
    s, before = attention(key_bias=False)
    after = merge_linears(before)
    assert [node.op.sections for node in after.nodes[1:3]] == [(32, 16), (16,)]
    assert "biases differ" in after.notes[0]
    s.assert_same(before, after)


@pytest.mark.parametrize(
    ("combine", "merged"), [(Multiply, "linear unzip activation multiply"), (Add, "linear activation add")]
)
def test_only_a_gated_pair_is_interleaved(combine, merged):
    s, before = mlp(combine)
    after = merge_linears(before)
    assert outline(after) == f"gather norm {merged} linear add"
    s.assert_same(before, after)


@pytest.mark.parametrize("norm", [False, True])
def test_rope_becomes_one_table_and_two_rotations(norm):
    s, before = attention(norm=norm)
    paired = pair_rope(before)
    after = tabulate_rope(paired)
    assert outline(after) == "rope_table " + outline(before).replace("rope", "rotate")
    s.assert_same(before, paired)
    s.assert_same(before, after)


def test_rope_that_differs_between_q_and_k_is_left_and_refused():
    _, before = attention(key_rope=Rope(8, (1.0, 0.3)))
    paired = pair_rope(before)
    assert tabulate_rope(paired).nodes == before.nodes
    assert "rotated or normed differently" in paired.notes[0]
    with pytest.raises(BuildError, match="no kernel computes rope"):
        fuse(paired, 1, None)


@pytest.mark.parametrize("target", [H100, ZEN])
def test_each_kv_head_is_cached_once(target):
    s, before = attention()
    after = page_kv(before, target)
    assert outline(after).endswith("rope rope cache_write cache_write paged_attention")
    assert [kind.heads for kind in after.types.values() if isinstance(kind, Cache)] == [2, 2]
    s.assert_same(before, after)


def test_keys_and_values_in_different_groups_stay_repeated():
    s, before = attention(value_heads=1)
    after = page_kv(before, H100)
    assert "repeat_heads repeat_heads cache_write" in outline(after)
    s.assert_same(before, after)


@pytest.mark.parametrize(
    ("tokens", "depth", "reuse_norm", "kernels"),
    [
        (1, None, False, "gather norm+linear+unzip+activation+multiply linear+add"),
        (16, None, False, "gather norm linear+unzip+activation+multiply linear+add"),
        (1, None, True, "gather norm linear+unzip+activation+multiply linear+add"),
        (1, 2, False, "gather norm+linear+unzip+activation multiply linear+add"),
        (1, 0, False, "gather norm linear unzip activation multiply linear add"),
    ],
)
def test_mlp_fusion(tokens, depth, reuse_norm, kernels):
    s, before = mlp(reuse_norm=reuse_norm)
    after = fuse(merge_linears(before), tokens, depth)
    assert outline(after) == kernels
    s.assert_same(before, after)


@pytest.mark.parametrize(
    ("norm", "kernels"),
    [
        (False, "linear+rotate+rotate+cache_write+cache_write"),
        (True, "linear+cache_write norm+norm+rotate+rotate+cache_write"),
    ],
)
def test_rope_and_kv_write_follow_the_matmul_unless_a_head_norm_intervenes(norm, kernels):
    s, before = attention(norm=norm)
    after = fuse(page_kv(merge_linears(tabulate_rope(pair_rope(before))), H100), 1, None)
    assert outline(after) == f"rope_table+gather {kernels} paged_attention"
    s.assert_same(before, after)


def test_operands_from_different_tiles_are_not_fused():
    after = fuse(merge_linears(mlp(Add)[1]), 16, None)
    assert outline(after) == "gather norm linear+activation add linear+add"
    assert "left add unfused: its operands are in different tiles" in after.notes


@pytest.mark.parametrize(
    ("tokens", "tail"), [(512, "gather linear add linear"), (64, "linear add gather linear"), (1, "linear add linear")]
)
def test_output_rows_are_chosen_right_after_the_last_attention(tokens, tail):
    s = Sketch()
    mixed = s(Attention(8, 0.3), s.x, s.x, s.x)
    before = s.finish(s.linear(s(Gather(), s(Add(), mixed, s.linear(mixed, 16)), "outputs"), 20))
    after = narrow_to_outputs(before, tokens, 64)
    assert outline(after) == f"gather attention {tail}"
    s.assert_same(before, after, chunks=(1, 1) if tokens == 1 else (5, 3))


def test_only_matmul_weights_are_put_in_panels():
    after = lay_out_weights(mlp(dtype="bf16")[1], ZEN)
    assert [after.types[name].layout for name in after.constants] == [Panels(), Panels(), *[Panels(32, 2)] * 3]


@pytest.mark.parametrize(
    ("target", "dtype", "stored"),
    [(ZEN, "bf16", "f32 bf16 bf16 f32"), (H100, "bf16", "bf16 bf16 bf16 f32"), (H100, "f16", "f32 f32 f32 f32")],
)
def test_activation_dtypes(target, dtype, stored):
    after = assign_dtypes(fuse(merge_linears(mlp(dtype=dtype)[1]), 16, None), target)
    assert " ".join(after.types[node.outputs[0]].dtype for node in after.nodes) == stored
