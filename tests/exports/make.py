"""Makes the ONNX files in this folder from tiny random models, with the exporters that people use.

    python tests/exports/make.py genai      # needs onnxruntime-genai; made with 0.18.0
    python tests/exports/make.py optimum    # needs optimum-onnx; made with 0.1.0 and transformers 4.57.6

The two exporters need different releases of transformers, so give each its own environment.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import tokenizers
import transformers

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

import tiny  # noqa: E402

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
SMALL |= {"head_dim": 16, "max_position_embeddings": 200, "hidden_act": "silu"}
QWEN2 = SMALL | {"hidden_size": 64, "use_sliding_window": False, "rope_parameters": None, "tie_word_embeddings": True}
GENAI = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-c", "{cache}", "-i", "{model}", "-o", "{output}"]
OPTIMUM = [sys.executable, "-m", "optimum.exporters.onnx", "--task", "text-generation-with-past", "-m", "{model}"]

# folder: the model in tiny.MODELS, changes to its settings, and the exporter's command
EXPORTS = {
    "genai-qwen3-fp32": ("qwen3", SMALL, [*GENAI, "-p", "fp32", "-e", "cpu"]),
    "genai-qwen2-fp16": ("qwen2", QWEN2, [*GENAI, "-p", "fp16", "-e", "cuda"]),
    "genai-qwen2-int4": ("qwen2", QWEN2, [*GENAI, "-p", "int4", "-e", "cpu"]),
    "optimum-qwen3": ("qwen3", SMALL, [*OPTIMUM, "{output}"]),
    "optimum-gpt2": ("gpt2", {"n_embd": 24, "n_positions": 200}, [*OPTIMUM, "{output}"]),
}


def export(name, changes, command, output):
    with tempfile.TemporaryDirectory() as model, tempfile.TemporaryDirectory() as cache:
        tiny.save(model, name, **changes)
        words = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))  # the exporters insist on a tokenizer
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(model)
        subprocess.run([part.format(model=model, cache=cache, output=output) for part in command], check=True)
    for path in [*output.glob("token*"), *output.glob("special_tokens*")]:
        path.unlink()


if __name__ == "__main__":
    for folder, recipe in EXPORTS.items():
        if folder.startswith(sys.argv[1]):
            export(*recipe, HERE / folder)
