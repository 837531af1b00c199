"""tsrun beside transformers on a Hopper GPU, with random weights in the shapes of published models.

Any other option, such as --quant int4, goes to `tscompile build`.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from engines import Transformers, Tsrun
from measure import TSCOMPILE, command_start, interleaved, prompt, report

from tscompile.targets import TARGETS

FIELDS = (
    *("model_type", "num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("intermediate_size", "vocab_size", "tie_word_embeddings"),
)
SHAPES = {
    "Qwen2.5-0.5B": ("qwen2", 24, 896, 14, 2, 64, 4864, 151936, True),
    "Qwen3-0.6B": ("qwen3", 28, 1024, 16, 8, 128, 3072, 151936, True),
    "Llama-3.2-1B": ("llama", 16, 2048, 32, 8, 64, 8192, 128256, True),
    "Mistral-7B": ("mistral", 32, 4096, 32, 8, 128, 14336, 32000, False),
    "Llama-3.1-8B": ("llama", 32, 4096, 32, 8, 128, 14336, 128256, False),
}


def write_config(shape, folder):
    config = dict(zip(FIELDS, SHAPES[shape], strict=True)) | {"max_position_embeddings": 8192, "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config))


def build(folder, *options):
    subprocess.run([*TSCOMPILE, "build", folder, "--target", "h100", "-o", folder / "m.tsa", *options], check=True)
    return folder / "m.tsa"


def speed(shape, folder, options):
    engines = {"tsrun": Tsrun(build(folder, "--random-weights", *options.build))}
    if options.peer:
        engines["transformers"] = Transformers(folder, random_weights=True)
    for title, length, count in (("prefill of 4,096 tokens", 4096, 0), ("decode after 1,024 tokens", 1024, 128)):
        cases = {name: partial(engine.time, prompt(length), count) for name, engine in engines.items()}
        results = {name: [run[count > 0] for run in runs] for name, runs in interleaved(cases, options.rounds).items()}
        report(f"{shape}: {title}, ms", results, 1e3)
    device = engines["tsrun"].model.engine.device
    read = sum(w["bytes"] for w in device.plan["weights"].values() if SHAPES[shape][-1] or "embed" not in w["name"])
    floor = (read + device.plan["page_bytes"] * 1088 / device.plan["page_tokens"]) / TARGETS["h100"].rates.bandwidth
    print(f"  bandwidth floor {floor * 1e3:.3f} ms, {floor / statistics.median(results['tsrun']):.0%} of the time")
    engines["tsrun"].model.close()


def start(shape, folder, options):
    """From a real file."""
    Transformers(folder, random_weights=True).model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(options.tokenizer / name, folder / name)
    artifact = build(folder)
    cases = {"tsrun generate": partial(command_start, artifact, "--raw")}
    report(f"{shape}: process start to first token, s", interleaved(cases, options.rounds))


def accuracy(shape, folder, options):
    import torch

    from tscompile.verify import agreement, compare, reference_logits

    Transformers(folder, random_weights=True).model.save_pretrained(folder)
    artifact, ids = build(folder, *options.build), prompt(4096)
    expected = reference_logits(folder, ids)
    print("  transformers bf16:", agreement(expected, reference_logits(folder, ids, torch.bfloat16)))
    torch.cuda.empty_cache()
    with Tsrun(artifact).model as model:
        for path, result in compare(model, ids, expected).items():
            print(f"  tsrun {path}:", result, flush=True)


def memory(shape, folder, options):
    """Device memory over 1,024 generated tokens, as the driver counts it."""
    import torch

    def used():
        free, total = torch.cuda.mem_get_info()
        return (total - free) / 1e6

    context, engine = used(), Tsrun(build(folder, "--random-weights", *options.build))
    levels, device = [used() for _ in engine.tokens(prompt(32), 1024)], engine.model.engine.device
    weights, kv = device.weight_bytes / 1e6, device.plan["page_bytes"] * 1056 / device.plan["page_tokens"] / 1e6
    extra = max(levels) - context - weights - kv
    print(f"{shape}: context {context:.0f} MB, weights {weights:.0f} MB, used KV {kv:.0f} MB")
    print(f"  tsrun: {levels[8]:.0f} MB at the start and {max(levels):.0f} at the peak, {extra:.0f} beyond those")
    engine.model.close()
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every length
    peer = Transformers(folder, random_weights=True).model
    peer.generate(torch.tensor([prompt(32)], device="cuda"), max_new_tokens=1024, min_new_tokens=1024, do_sample=False)
    print(f"  transformers: {used():.0f} MB")


BENCHMARKS = {"speed": speed, "start": start, "accuracy": accuracy, "memory": memory}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=BENCHMARKS)
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--peer", action="store_true", help="also run transformers, which compiles for a minute")
    parser.add_argument("--tokenizer", type=Path, help="for `start`: a folder with tokenizer.json")
    parser.add_argument("--rounds", type=int, default=5)
    options, build_options = parser.parse_known_args()
    options.build = build_options
    for shape in options.shapes:
        with tempfile.TemporaryDirectory() as folder:
            write_config(shape, Path(folder))
            BENCHMARKS[options.benchmark](shape, Path(folder), options)


if __name__ == "__main__":
    main()
