import pytest

from tscompile.source_model import reference_logits
from tscompile.verify import SAMPLE, compare


@pytest.mark.parametrize(
    ("name", "length"), [("HuggingFaceTB/SmolLM2-135M-Instruct", 4096), ("openai-community/gpt2", 1024)]
)
def test_logits_match_transformers(hub, load, name, length):
    model = load(hub(name))
    ids = (model.tokenize(SAMPLE.read_text("utf-8")) * 9)[:length]
    assert len(ids) == length
    for path, result in compare(model, ids, reference_logits(hub(name), ids)).items():
        assert result.mean_kl <= 0.001, path
        assert result.top1 > 0.95, path
