"""What it means for a model on several ranks to match the same on one."""

from contextlib import closing

import deepseek_v4
import tiny
import torch

from tscompile.frontend import read_source
from tscompile.quant.options import Lossy
from tscompile.quant.samples import Walk
from tscompile.quant.store import Store


def options(quant, context=64):
    return {"max_context": context} | ({"quant": quant, "calibrate": False} if quant else {})


def folder_of(name, checkpoint, scratch):
    return deepseek_v4.save(scratch) if name == "deepseek_v4" else checkpoint(name)


def exact_logits(folder, quant, ids):
    """With the same rounded weights, and all else in f32."""
    with closing(Store()) as store:
        model = Lossy(quant, calibrate=False).apply(read_source(folder, len(ids), False), store, False)
        walk = Walk(model.graph, model.read, [ids])
        for node in model.graph.nodes:
            walk.advance(node)
    return walk.values[model.graph.result].cpu()


def typical_error(found, expected):
    """That of the median row, since rounding sends an occasional token to another expert."""
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1)).median())


def assert_match(many, one, folder, quant, length, decoded):
    """Sums in another order tip 16-bit and 8-bit activations either way, so one rank's own rounding sets the limit."""
    ids = tiny.tokens(length)
    exact = exact_logits(folder, quant, ids)
    for positions, stepwise in ((range(length - 1, 0, -3)[::-1], False), (range(length - decoded, length), True)):
        found, expected = (torch.from_numpy(model.logits(ids, positions, stepwise=stepwise)) for model in (many, one))
        difference, rounding = typical_error(found, expected), typical_error(expected, exact[positions])
        print(f"ranks differ from one by {difference:.1e}, and one from exact by {rounding:.1e}")
        assert difference < min(3 * rounding + 2e-6, 0.05)
    made = many.generate(ids[:4], max_tokens=decoded, ignore_eos=True, temperature=0).token_ids
    logits = one.logits(ids[:4] + made[:-1])[3:]
    assert (logits.max(1) - logits[range(decoded), made]).max() <= 8 * rounding * logits.std() + 1e-4
