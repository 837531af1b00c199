"""Sparse attention's kernels against its reference."""

import pytest
import tiny
import torch

import tscompile
from tscompile import passes
from tscompile.errors import BuildError
from tscompile.frontend import read_source
from tscompile.ir.reference import Evaluator
from tscompile.targets import TARGETS, host
from tsrun.sampling import Sampling
from tsrun.step import Output, Step

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("target", "name", "length"),
    [
        ("host", "qwen3", 1533),
        pytest.param("host", "llama", 1533, marks=slow),
        pytest.param("emulated", "qwen3", 893, marks=slow),
        ("h100", "qwen3", 4093),
        ("h100", "llama", 4093),
    ],
)
def test_decoding_reads_the_pages_that_the_reference_chooses(checkpoint, load, target, name, length):
    """Decoding fills a page, alone and beside a sequence that reads several tokens, which is exact."""
    folder, size = checkpoint(name, num_hidden_layers=1), 3 if target == "emulated" else 12
    device = load(folder, target, sparse_attention=512 if target == "emulated" else 768).engine.device
    source, chip = read_source(folder, None, False), host() if target == "host" else TARGETS["h100"]
    sparse, exact = (
        Evaluator(passes.run(source.graph, passes.target_passes(chip, budget=budget)), source.tensors.read)
        for budget in (512 if target == "emulated" else 768, None)
    )
    ids, pages = tiny.tokens(length + 200), list(range(length // chip.page_tokens + 4))[::-1]
    device.commit_pages(len(pages) + 1)
    errors, losses, start = [], [], 0
    for end in [*range(500, length, 500), length, *range(length + 1, length + 1 + size), length + 140, length + 141]:
        step = Step(chip.page_tokens)
        if end - start == 1 and end % 2:
            step.add([1, 2, 3], 0, [len(pages)])
        step.outputs = [Output(step.add(ids[start:end], start, pages) + end - start - 1, 0, Sampling(), 0)]
        expected, whole, found = sparse(step), exact(step), device.logits(step).copy()
        if end - start == 1:
            errors.append(tiny.error(found, expected))
            losses.append(tiny.error(whole, expected))
        else:
            assert tiny.error(found, whole) < 0.01
        start = end
    errors, losses = torch.tensor(errors), torch.tensor(losses)
    assert (errors < losses / 8).float().mean() >= 0.6  # rounding may swap two pages that score alike
    assert errors.max() < 1.5 * losses.max()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("qwen3", {"sparse_attention": 8}, "from 512"),
        ("qwen3", {"kv_dtype": "int8"}, "--kv-dtype"),
        ("mistral", {}, "has none"),
    ],
)
def test_what_it_cannot_serve_is_refused(checkpoint, tmp_path, name, options, message):
    with pytest.raises(BuildError, match=message):
        tscompile.build(checkpoint(name), tmp_path / "m.tsa", **{"sparse_attention": 512} | options)
