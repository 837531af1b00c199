"""Measures `tsrun serve` over loopback HTTP. Run it on an idle machine.

    python benchmarks/serve.py ARTIFACT start cached chinese overhead throughput crowd soak [--gguf FILE]

`chinese` needs an artifact with a tokenizer, and `start` one with real weights. The rest use token ids.
"""

import argparse
import asyncio
import json
import random
import resource
import socket
import statistics
import subprocess
import time
import urllib.request
from contextlib import ExitStack, contextmanager
from functools import partial

from measure import TSRUN, interleaved, report

import tsrun
from tsrun.artifact import Artifact
from tsrun.devices.quota import default_threads

GREEDY = {"temperature": 0, "ignore_eos": True, "speculate": False}  # replies to random tokens are loops
CHINESE = "的一是在不了有和人这中大为上个国我以要他时来用们生到作地于出就分对成会可主发年动同工也能下过子说产种，。"


class Server:
    def __init__(self, artifact):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        with Artifact(artifact) as opened:
            self.info = opened.manifest["model"]

    def prompt(self, length):
        return random.choices(range(self.info["sampled_vocabulary"]), k=length)

    def metric(self, name):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{self.port}/metrics") as response:
            return next(float(line.split()[1]) for line in response if line.startswith(f"{name} ".encode()))

    async def stream(self, count, leave=False, **body):
        """Seconds to the first and the last token, and the usage."""
        body |= {"max_tokens": count, "stream": True, "stream_options": {"include_usage": True}}
        data, route = json.dumps(GREEDY | body).encode(), "chat/" * ("messages" in body) + "completions"
        head = f"POST /v1/{route} HTTP/1.1\r\nHost: a\r\nConnection: close\r\nContent-Length: {len(data)}\r\n\r\n"
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        try:
            start = time.perf_counter()
            writer.write(head.encode() + data)
            await reader.readuntil(b"data: ")
            first = time.perf_counter() - start
            if leave:
                return None
            *_, usage, done = (await reader.read()).split(b"data: ")
            last = time.perf_counter() - start
        finally:
            writer.close()
        usage = json.loads(usage.splitlines()[0])["usage"]
        assert done.startswith(b"[DONE]") and usage["completion_tokens"] == count
        return first, last, usage

    def together(self, requests):
        async def gather():
            return await asyncio.gather(*requests)

        return asyncio.run(gather())

    def one(self, count, **body):
        return asyncio.run(self.stream(count, **body))


@contextmanager
def _running(server, command, **options):
    server.born = time.perf_counter()
    with subprocess.Popen([*command, "--port", str(server.port)], **options) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", server.port)) == 0:
                        break
                time.sleep(0.005)
            yield server
        finally:
            process.terminate()


def serving(given):
    options = ["--threads", str(given.threads), *(["--max-memory", given.max_memory] if given.max_memory else [])]
    return _running(Server(given.artifact), [*TSRUN, "serve", given.artifact, *options])


@contextmanager
def llama_serving(given):
    context = given.streams * (given.prompt_tokens + given.gen_tokens + 64)
    command = ["llama-server", "-m", given.gguf, "--host", "127.0.0.1", "--offline", "--cache-ram", "0"]
    command += ["-t", str(given.threads), "-np", str(given.streams), "-c", str(context)]
    with _running(Server(given.artifact), command, stderr=subprocess.DEVNULL) as server:
        time.sleep(3)  # it listens while it loads
        yield server


def percentiles(title, seconds):
    p95 = statistics.quantiles(seconds, n=20, method="inclusive")[-1]
    print(f"\n{title}: median {1e3 * statistics.median(seconds):.2f} ms, P95 {1e3 * p95:.2f} ms", flush=True)


def start(given):
    def once():
        with serving(given) as server:
            chat = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
            server.one(4, leave=True, **chat if server.info["chat"]["template"] else {"prompt": server.prompt(16)})
            return time.perf_counter() - server.born

    report("Process start to the first streamed token, s", interleaved({"tsrun serve": once}, given.rounds))


def cached(given):
    with serving(given) as server:
        history = server.prompt(4096)
        runs = [server.one(1, prompt=history + server.prompt(64)) for _ in range(43)][3:]
    assert min(usage["prompt_tokens_details"]["cached_tokens"] for _, _, usage in runs) >= 4096
    percentiles("First token with 4,096 tokens cached and 64 new", [first for first, _, _ in runs])


def chinese(given):
    with serving(given) as server:
        texts = ("".join(random.choices(CHINESE, k=4096)) for _ in range(63))
        if server.info["chat"]["template"]:
            runs = [server.one(1, messages=[{"role": "user", "content": text}]) for text in texts][3:]
        else:
            runs = [server.one(1, prompt=text) for text in texts][3:]
    title = f"First token for 4,096 random common Chinese characters ({runs[0][2]['prompt_tokens']} tokens), uncached"
    percentiles(title, [first for first, _, _ in runs])


def overhead(given):
    count = given.gen_tokens
    with serving(given) as server, tsrun.load(given.artifact, threads=given.threads) as model:

        def over_http():
            first, last, _ = server.one(count + 1, prompt=server.prompt(16))
            return (last - first) / count

        def in_python():
            stamps = [time.perf_counter() for _ in model.stream(server.prompt(16), max_tokens=count + 1, **GREEDY)]
            return (stamps[count] - stamps[0]) / count

        results = interleaved({"HTTP": over_http, "Python API": in_python}, given.rounds)
    report("Time between the tokens of one stream, ms", results, 1e3)


def throughput(given):
    def rate(server):
        prompts = [server.prompt(given.prompt_tokens) for _ in range(given.streams)]
        begun = time.perf_counter()
        server.together([server.stream(given.gen_tokens, prompt=prompt) for prompt in prompts])
        return given.streams * given.gen_tokens / (time.perf_counter() - begun)

    kinds = {"tsrun serve": serving} | ({"llama-server": llama_serving} if given.gguf else {})
    with ExitStack() as stack:
        cases = {name: partial(rate, stack.enter_context(kind(given))) for name, kind in kinds.items()}
        results = interleaved(cases, given.rounds)
    sizes = f"{given.streams} streams, {given.prompt_tokens} in and {given.gen_tokens} out"
    report(f"Output tokens a second, prefill included: {sizes}", results)


def _mixed(server, streams, longest):
    """A tenth of the clients leave after their first token."""
    bodies = ({"prompt": server.prompt(random.randint(1, longest)), "leave": n % 10 == 0} for n in range(streams))
    return server.together([server.stream(200 if body["leave"] else 8, **body) for body in bodies])


def _held_pages(server):
    time.sleep(1)
    return server.metric("tsrun_kv_pages_used")


def crowd(given):
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    with serving(given) as server:
        whole = sum(result is not None for result in _mixed(server, 1000, 16))
        print(f"\n1,000 streams: {whole} ended whole, {1000 - whole} left, {_held_pages(server):.0f} pages still held")


def soak(given):
    with serving(given) as server:
        for minute in range(1, 11):
            end, count = time.monotonic() + 60, 0
            while (begun := time.monotonic()) < end:
                count += len(_mixed(server, 20, 300))
                time.sleep((time.monotonic() - begun) * (1 / given.load - 1))
            resident, held = server.metric("process_resident_memory_bytes") / 2**20, _held_pages(server)
            print(f"minute {minute}: {count} requests, {resident:.1f} MiB resident, {held:.0f} pages held", flush=True)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (start, cached, chinese, overhead, throughput, crowd, soak)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("artifact")
    parser.add_argument("cases", nargs="+", choices=cases)
    for name, default in (("--streams", 64), ("--prompt-tokens", 512), ("--gen-tokens", 256), ("--rounds", 5)):
        parser.add_argument(name, type=int, default=default, help=f"default: {default}")
    parser.add_argument(
        "--gguf", help="the same model for the llama-server on the PATH, to compare throughput on the CPU"
    )
    parser.add_argument("--load", type=float, default=1.0, help="the share of the soak that is not rest")
    parser.add_argument("--threads", type=int, default=default_threads(), help="for a CPU target; default: one a core")
    parser.add_argument("--max-memory", help="the server's; with a small one, a soak fills the cache at once")
    arguments = parser.parse_args()
    for name in arguments.cases:
        cases[name](arguments)
