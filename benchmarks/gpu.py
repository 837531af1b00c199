"""tsrun beside transformers on a Hopper GPU, with random weights in the shapes of published models.

Any other option, such as --quant int4, goes to `tscompile build`.
"""

import argparse
import json
import random
import shutil
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from engines import Transformers, Tsrun
from measure import TSCOMPILE, command_start, interleaved, prompt, report

from tscompile.targets import TARGETS
from tsrun.artifact import Artifact
from tsrun.sampling import Sampling
from tsrun.step import Output, Step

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


def write_config(shape, folder, **changes):
    if shape in SHAPES:
        config = dict(zip(FIELDS, SHAPES[shape], strict=True)) | {"max_position_embeddings": 8192, "dtype": "bfloat16"}
    else:
        config = json.loads(Path(shape, "config.json").read_bytes())
    config.get("text_config", config).update(changes)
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
    with Artifact(folder / "m.tsa") as artifact:
        kernels = json.loads(artifact.read(artifact.manifest["targets"][0]["report"]))["buckets"][0]["kernels"]
    floor = sum(kernel["bytes"] * len(kernel["nodes"]) for kernel in kernels) / TARGETS["h100"].rates.bandwidth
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

    from tscompile.source_model import reference_logits
    from tscompile.verify import agreement, compare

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


def _submit(device, sequences, cached, tokens, context):
    """Leaves on the device a step of `tokens` random tokens for each sequence, and returns its bucket."""
    step = Step(device.plan["page_tokens"])
    size = context // step.page_tokens
    pages = random.Random(0).sample(range(sequences * size), sequences * size)
    device.commit_pages(len(pages))
    for index in range(sequences):
        ids = random.Random(cached + index).choices(range(device.vocabulary), k=tokens)
        step.outputs.append(
            Output(step.add(ids, cached, pages[index * size :][:size]) + tokens - 1, index, Sampling(), 0)
        )
    device.submit(step)()
    return device.bucket_for(step)


def latent(shape, folder, options):
    """The decode kernel and the merging of its splits, on the latents that a prefill left, over two layers in turn."""
    write_config(shape, folder, num_hidden_layers=2, first_k_dense_replace=2)
    with Tsrun(build(folder, "--random-weights", *options.build)).model as model:
        device, config = model.engine.device, json.loads((folder / "config.json").read_bytes())
        for cached in range(0, 4096, 64):
            _submit(device, 64, cached, 64, 4096)
        bucket = _submit(device, 64, 4095, 1, 4096)
        launches = [launch for launch in bucket["launches"] if launch["kernel"].startswith(("latent_att", "combine"))]
        replay, times = device.record(bucket | {"launches": launches * 20}), []
        for _ in range(options.rounds + 1):
            began = time.perf_counter()
            replay()
            device.driver.mark(0)()
            times.append((time.perf_counter() - began) / 40)
    heads, seconds = config.get("text_config", config)["num_attention_heads"], statistics.median(times[1:])
    print(f"{shape}: {heads} heads, batch 64, 4,096 tokens: {seconds * 1e6:.1f} us")
    print(f"  {64 * 4096 * 1152 / seconds / 1e12:.2f} TB/s, {64 * 4096 * heads * 2176 / seconds / 1e12:.0f} TFLOP/s")


def routing(shape, folder, options):
    """How the random routers spread a prompt, from the lengths of the lists that the kernels make."""
    with Tsrun(build(folder, "--random-weights", *options.build)).model as model:
        report_routing(model.engine.device)


def report_routing(device):
    bucket = _submit(device, 1, 0, 4096, 4096)
    listings = [index for index, launch in enumerate(bucket["launches"]) if launch["kernel"].startswith("list_picks")]
    for title, index in (("first", listings[0]), ("middle", listings[len(listings) // 2]), ("last", listings[-1])):
        device.record(bucket | {"launches": bucket["launches"][: index + 1]})()
        launch = bucket["launches"][index]
        data = device.driver.read(device.addresses["arena"] + launch["arguments"][-1][1], 4 * launch["grid"][0])
        lengths = np.frombuffer(data, np.int32)
        print(
            f"  {title} layer: {(lengths > 0).sum()} of {len(lengths)} experts used, by",
            np.percentile(lengths, [10, 50, 90]),
            "tokens",
        )


BENCHMARKS = {
    "speed": speed,
    "latent": latent,
    "routing": routing,
    "start": start,
    "accuracy": accuracy,
    "memory": memory,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=BENCHMARKS)
    parser.add_argument("shapes", nargs="+", help=f"{', '.join(SHAPES)}, or a folder with a config.json")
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
