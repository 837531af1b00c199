"""Every family and format at lengths and batches that no schedule was tuned for, against the floor.

A model has its published width and random weights. It keeps a few layers, and the same share of its vocabulary.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

from floor import Floor

import tscompile
import tsrun
from tsrun.bench import bench

AVX2 = {"targets": ["x86-64-avx2"]}
GPT2 = {"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 12, "n_positions": 1100, "vocab_size": 50257}
# name: configuration, layers, build options, other changes
CASES = {
    "llama bf16": ("Llama-3.2-1B-Instruct", 2, {}, {}),
    "llama f16": ("Llama-3.2-1B-Instruct", 2, {}, {"torch_dtype": "float16"}),
    "llama int8": ("Llama-3.2-1B-Instruct", 2, {"quant": "int8"}, {}),
    "llama fp8": ("Llama-3.2-1B-Instruct", 2, {"quant": "fp8"}, {}),
    "qwen2 int4": ("Qwen2.5-0.5B", 8, {"quant": "int4"}, {}),
    "qwen3 int4 kv8": ("Qwen3-0.6B", 6, {"quant": "int4", "kv_dtype": "int8"}, {}),
    "qwen3 bf16 avx2": ("Qwen3-0.6B", 4, AVX2, {}),
    "qwen3 int8 avx2": ("Qwen3-0.6B", 4, AVX2 | {"quant": "int8"}, {}),
    "mistral int4 avx2": ("Mistral-7B-v0.1", 1, AVX2 | {"quant": "int4"}, {}),
    "qwen2 int4 avx2-vnni": ("Qwen2.5-0.5B", 8, {"targets": ["x86-64-avx2-vnni"], "quant": "int4"}, {}),
    "qwen2 int8 avx512": ("Qwen2.5-0.5B", 8, {"targets": ["x86-64-avx512"], "quant": "int8"}, {}),
    "gemma3 bf16": ("Gemma-3-1B-it", 6, {}, {}),
    "phi3 int4": ("Phi-3-mini-128k-instruct", 1, {"quant": "int4"}, {"rope_scaling": None}),
    "gpt2 f32": (GPT2, 12, {}, {}),
    "qwen3-moe fp8 blocks": ("Qwen3-30B-A3B-FP8", 2, {}, {}),
    "deepseek-v2 int8": ("DeepSeek-V2-Lite", 2, {"quant": "int8"}, {}),
    "deepseek-v2 int8 256": ("DeepSeek-V2-Lite", 2, {"quant": "int8", "max_sequences": 256}, {}),
    "kimi int4": ("Kimi-K2.5", 1, {}, {"n_routed_experts": 48, "first_k_dense_replace": 0}),
    "minimax awq": ("MiniMax-M2-AWQ", 1, {}, {"num_local_experts": 64}),
    "qwen3.5 bf16": ("Qwen3.5-0.8B", 4, {}, {}),
    "qwen3.6 nvfp4": ("Qwen3.6-27B-NVFP4", 1, {}, {}),
    "deepseek-v4 fp4": ("DeepSeek-V4-Flash", 2, {}, {"compress_ratios": [128, 4], "n_routed_experts": 32}),
}
GPU_CASES = {
    "llama bf16": ("Llama-3.1-8B", 8, {}, {}),
    "llama fp8": ("Llama-3.1-8B", 8, {"quant": "fp8"}, {}),
    "llama int4": ("Llama-3.1-8B", 8, {"quant": "int4"}, {}),
    "llama bf16 256": ("Llama-3.1-8B", 8, {"max_sequences": 256}, {}),
    "llama fp8 256": ("Llama-3.1-8B", 8, {"quant": "fp8", "max_sequences": 256}, {}),
    "deepseek-v2 bf16 256": ("DeepSeek-V2-Lite", 7, {"max_sequences": 256}, {}),
    "mistral int8 kv8": ("Mistral-7B-v0.1", 8, {"quant": "int8", "kv_dtype": "int8"}, {}),
    "qwen2 int4": ("Qwen2.5-0.5B", 24, {"quant": "int4"}, {}),
    "qwen3 fp8 blocks": ("Qwen3-8B-FP8", 9, {}, {}),
    "gemma3 bf16": ("Gemma-3-1B-it", 26, {}, {}),
    "phi3 f16": ("Phi-3-mini-128k-instruct", 8, {}, {"rope_scaling": None, "torch_dtype": "float16"}),
    "gpt2 f32": (GPT2, 12, {}, {}),
    "qwen3-moe fp8 blocks": ("Qwen3-30B-A3B-FP8", 8, {}, {}),
    "deepseek-v2 bf16": ("DeepSeek-V2-Lite", 7, {}, {}),
    "kimi int4": ("Kimi-K2.5", 2, {}, {"n_routed_experts": 192, "first_k_dense_replace": 0}),
    "minimax awq": ("MiniMax-M2-AWQ", 3, {}, {}),
    "qwen3.5 bf16": ("Qwen3.5-0.8B", 24, {}, {}),
    "qwen3.6 nvfp4": ("Qwen3.6-27B-NVFP4", 8, {}, {}),
    "deepseek-v4 fp4": ("DeepSeek-V4-Flash", 2, {}, {"compress_ratios": [128, 4]}),
}
LONGEST = 20  # seconds at the floor, past which a prompt is left out


def build(case, folder, published, target):
    source, layers, options, changes = case
    whole = source if source is GPT2 else json.loads((published / source / "config.json").read_bytes())
    text = whole.get("text_config", whole)
    if total := text.get("num_hidden_layers"):
        text |= {"num_hidden_layers": layers, "vocab_size": text["vocab_size"] * layers // total // 64 * 64} | changes
        text |= {key: text[key][:layers] for key in ("layer_types", "attn_type_list") if key in text}
    for level in (whole, text):
        level |= {key: 2 for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in level}
    (folder / "config.json").write_text(json.dumps(whole))
    start = time.perf_counter()
    tscompile.build(folder, folder / "m.tsa", random_weights=True, draft="none", **{"targets": [target]} | options)
    return time.perf_counter() - start


def one_stream(model, length):
    """Seconds to the first token, and for each later one."""
    prompt = random.choices(range(model.info["sampled_vocabulary"]), k=length)
    start = time.perf_counter()
    stamps = [time.perf_counter() for _ in model.stream(prompt, max_tokens=9, temperature=0, ignore_eos=True)]
    return stamps[0] - start, statistics.median(b - a for a, b in pairwise(stamps[:9]))


def timings(path, given):
    """Yields each case, its seconds and its floor, several times over for the short ones."""
    floor = Floor(path, given.gigahertz)
    with tsrun.load(path, prefix_cache=False, speculate=False) as model:
        for length in given.prompts:
            if length < model.context and (least := floor.prefill(length)) < LONGEST:
                one_stream(model, length if least < 0.1 else 1)  # a GPU records a bucket's graph when first used
                for _ in range(7 if least < 0.1 else 3 if least < 1 else 1):
                    first, later = one_stream(model, length)
                    floor.refresh()
                    yield f"prompt of {length}", first, floor.prefill(length)
                    yield f"token after {length}", later, floor.step(1, 1, length + 4)
        for batch in given.batches:
            for _ in range(1 if batch > 20 else 3):
                seconds = bench(model, 4, 8, batch, 1)["decode_ms_per_token"] / 1e3
                floor.refresh()
                yield f"step of {batch} streams", seconds, floor.step(batch, 1, 8)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path, help="a folder with each model's config.json, in a folder of its name")
    parser.add_argument("names", nargs="*", help="only the cases with one of these in their names")
    parser.add_argument("--prompts", nargs="*", type=int, default=[1, 37, 1000, 30000])
    parser.add_argument("--batches", nargs="*", type=int, default=[3, 17, 200])
    parser.add_argument("--gigahertz", type=float, default=4.15, help="the cores' clock under vector load")
    parser.add_argument("--target", default="host", help="or h100, which has cases of its own")
    given, ranking = parser.parse_args(), []
    table = CASES if given.target == "host" else GPU_CASES
    for name in (name for name in table if any(part in name for part in given.names or [""])):
        with tempfile.TemporaryDirectory() as folder:
            print(f"{name}: built in {build(table[name], Path(folder), given.configs, given.target):.1f} s")
            cases = defaultdict(list)
            for case, seconds, least in timings(Path(folder, "m.tsa"), given):
                cases[case].append((seconds, least / seconds))
        for case, runs in cases.items():
            seconds, share = map(statistics.median, zip(*runs, strict=True))
            print(f"  {case:22}{1e3 * seconds:10.2f} ms {share:5.0%} of the floor's speed", flush=True)
            ranking.append((share, name, case))
    print("\nFurthest from the floor")
    for share, name, case in sorted(ranking)[:15]:
        print(f"  {share:4.0%} {name}, {case}")


if __name__ == "__main__":
    main()
