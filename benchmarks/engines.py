"""tsrun and its peers behind one interface.

As a program, `engines.py NAME PATH` prints a model's first token and exits, so that a start can be timed.
"""

import json
import os
import sys
import time

THREADS = len(os.sched_getaffinity(0))
QUESTION = "What is the capital of France?"


class Engine:
    def tokens(self, ids, count):
        """Yields once for each of `count` greedy tokens."""
        raise NotImplementedError

    def time(self, ids, count):
        """Seconds to the first token, and seconds for each of `count` more."""
        start = time.perf_counter()
        stamps = [time.perf_counter() for _ in self.tokens(ids, count + 1)]
        return stamps[0] - start, (stamps[count] - stamps[0]) / max(count, 1)


class Tsrun(Engine):
    def __init__(self, path):
        import tsrun

        self.model = tsrun.load(path, prefix_cache=False, speculate=False)

    def encode(self, text):
        return self.model.tokenize(text)

    def tokens(self, ids, count):
        return self.model.stream(ids, max_tokens=count, temperature=0, ignore_eos=True)


class LlamaCpp(Engine):
    def __init__(self, path):
        import llama_cpp

        self.library = llama_cpp
        settings = {"n_threads": THREADS, "n_threads_batch": THREADS, "n_gpu_layers": -1, "flash_attn": True}
        self.model = llama_cpp.Llama(str(path), n_ctx=4352, verbose=False, **settings)

    def encode(self, text):
        return self.model.tokenize(text.encode())

    def tokens(self, ids, count):
        import numpy as np

        self.model.reset()
        for _ in range(count):
            self.model.eval(ids)
            logits = self.library.llama_get_logits_ith(self.model.ctx, -1)
            ids = [int(np.ctypeslib.as_array(logits, (self.model.n_vocab(),)).argmax())]
            yield


class OnnxRuntimeGenAI(Engine):
    def __init__(self, path):
        import onnxruntime_genai

        self.library = onnxruntime_genai
        config = self.library.Config(str(path))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": THREADS}}}}))
        self.model = self.library.Model(config)

    def encode(self, text):
        return self.library.Tokenizer(self.model).encode(text).tolist()

    def tokens(self, ids, count):
        """Each generator has a KV cache of its own, so nothing is kept from an earlier prompt."""
        settings, length = self.library.GeneratorParams(self.model), len(ids) + count
        settings.set_search_options(do_sample=False, repetition_penalty=1.0, min_length=length, max_length=length)
        generator = self.library.Generator(self.model, settings)
        generator.append_tokens(ids)
        for _ in range(count):
            generator.generate_next_token()
            yield


class OpenVino(Engine):
    """With the scheduler that it uses by default for one request at a time, less its prefix cache."""

    def __init__(self, path):
        import openvino_genai

        self.library = openvino_genai
        scheduler = self.library.SchedulerConfig()
        scheduler.enable_prefix_caching, scheduler.max_num_batched_tokens = False, sys.maxsize
        self.model = self.library.LLMPipeline(path, "CPU", scheduler_config=scheduler, INFERENCE_NUM_THREADS=THREADS)

    def encode(self, text):
        return self.model.get_tokenizer().encode(text).input_ids.data[0].tolist()

    def generate(self, ids, count):
        import numpy as np
        from openvino import Tensor

        row = np.array([ids], np.int64)
        settings = self.library.GenerationConfig(max_new_tokens=count, ignore_eos=True)
        return self.model.generate(self.library.TokenizedInputs(Tensor(row), Tensor(np.ones_like(row))), settings)

    def tokens(self, ids, count):
        yield from self.generate(ids, count).tokens[0]

    def time(self, ids, count):
        """By its own clock, since `generate` returns only at the end."""
        metrics = self.generate(ids, count + 1).perf_metrics
        return metrics.get_ttft().mean / 1e3, metrics.get_tpot().mean / 1e3 if count else 0.0


class Transformers(Engine):
    """In bf16. On a GPU, decoding goes through torch.compile and CUDA graphs, with a static cache."""

    def __init__(self, path, random_weights=False):
        import torch
        import transformers

        transformers.logging.disable_progress_bar()
        self.path, self.device = path, "cuda" if torch.cuda.is_available() else "cpu"
        kind = transformers.AutoModelForCausalLM
        with torch.device(self.device):
            if random_weights:
                self.model = kind.from_config(
                    transformers.AutoConfig.from_pretrained(path), dtype=torch.bfloat16
                ).eval()
            else:
                self.model = kind.from_pretrained(path, dtype=torch.bfloat16)
        self.decode, self.cache = self.forward, None
        if self.device == "cuda":
            torch._inductor.config.coordinate_descent_tuning = True
            self.decode = torch.compile(self.forward, mode="reduce-overhead")
            self.cache = transformers.StaticCache(config=self.model.config, max_cache_len=1280)

    def encode(self, text):
        import transformers

        return transformers.AutoTokenizer.from_pretrained(self.path)(text).input_ids

    def forward(self, ids, cache):
        return self.model(ids, past_key_values=cache, use_cache=cache is not None, logits_to_keep=1).logits.argmax(-1)

    def tokens(self, ids, count):
        import torch
        import transformers

        cache = None
        if count > 1:
            cache = transformers.DynamicCache() if self.cache is None else self.cache
            cache.reset()
        with torch.no_grad():
            token = self.forward(torch.tensor([ids], device=self.device), cache)
            yield token.item()
            for _ in range(count - 1):
                token = self.decode(token, cache).clone()
                yield token.item()


ENGINES = {
    "tsrun": Tsrun,
    "llama.cpp": LlamaCpp,
    "onnxruntime-genai": OnnxRuntimeGenAI,
    "openvino": OpenVino,
    "transformers": Transformers,
}

if __name__ == "__main__":
    engine = ENGINES[sys.argv[1]](sys.argv[2])
    next(iter(engine.tokens(engine.encode(QUESTION), 1)))
    print("ready", flush=True)
    os._exit(0)
