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


def assert_match(many, one, folder, quant, length, decoded):
    """Sums in another order tip 16-bit and 8-bit activations either way, so one rank's own rounding sets the limit."""
    ids = tiny.tokens(length)
    ways = [(range(length // 2, length, 3), False), ([length - 1], False), (range(length - decoded, length), True)]
    found, expected = (
        torch.cat([torch.from_numpy(model.logits(ids, positions, stepwise=how)) for positions, how in ways])
        for model in (many, one)
    )
    exact = exact_logits(folder, quant, ids)[[position for positions, _ in ways for position in positions]]
    difference, rounding = tiny.error(found, expected), tiny.error(expected, exact)
    print(f"ranks differ from one by {difference:.1e}, and one from exact by {rounding:.1e}")
    assert difference < min(2 * rounding + 2e-6, 0.1)
    made = many.generate(ids[:4], max_tokens=decoded, ignore_eos=True, temperature=0).token_ids
    logits = one.logits(ids[:4] + made[:-1])[3:]
    assert (logits.max(1) - logits[range(decoded), made]).max() <= 8 * rounding * logits.std() + 1e-4
