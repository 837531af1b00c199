"""A real server process, driven by the clients that agents use."""

import asyncio
import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Literal

import httpx
import numpy as np
import openai
import pydantic
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from prometheus_client.parser import text_string_to_metric_families

KEY = "secret"
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
ENDLESS = {"prompt": [1], "max_tokens": 4000, "ignore_eos": True}


class City(pydantic.BaseModel):
    """A city."""

    name: Literal["Paris", "Rome"]
    is_capital: bool


@tool
def weather(city: Literal["Paris", "Rome"]) -> str:
    """The weather in a city."""
    return f"Sunny in {city}"


class Server:
    def __init__(self, process):
        self.process, self.url = process, process.stderr.readline().split()[-1]
        self.client = openai.OpenAI(base_url=self.url, api_key=KEY, max_retries=0)
        self.http = httpx.Client(base_url=self.url.removesuffix("v1"), headers={"authorization": f"Bearer {KEY}"})

    def chat(self, messages=FRANCE, **options):
        return self.client.chat.completions.create(model="m", messages=messages, **options)

    def metrics(self):
        families = text_string_to_metric_families(self.http.get("metrics").text)
        return {".".join([s.name, *s.labels.values()]): s.value for family in families for s in family.samples}

    def settle(self, **expected):
        for _ in range(600):
            if (found := {name: self.metrics()[f"tsrun_{name}"] for name in expected}) == expected:
                break
            time.sleep(0.05)
        assert found == expected

    async def post(self, **body):
        """A connection with a request on it."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.http.base_url.port)
        data = json.dumps(body)
        head = f"Host: a\r\nAuthorization: Bearer {KEY}\r\nConnection: close\r\nContent-Length: {len(data)}"
        writer.write(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{data}".encode())
        await writer.drain()
        return reader, writer


@contextmanager
def serving(path, *options):
    command = [sys.executable, "-m", "tsrun", "serve", path, "--port", "0", "--model-name", "m", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield Server(process)
        finally:
            process.terminate()
            errors = process.stderr.read()
        assert errors == ""  # no prompt, and no traceback


@pytest.fixture(scope="module")
def server(smol, artifact):
    with serving(artifact(smol), "--api-key", KEY, "--max-body", "1M") as running:
        yield running


@pytest.fixture
def tiny_server(checkpoint, artifact, load):
    def start(*options, target="host"):
        load(checkpoint("qwen3"), target)  # skips where the hardware is missing
        return serving(artifact(checkpoint("qwen3"), target), "--threads", "1", *options)

    return start


def test_chat_whole_and_streamed(server):
    whole = server.chat(max_completion_tokens=30, n=1, user="me", stop=None)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (
        "The capital of France is Paris.",
        "stop",
    )
    *chunks, last = server.chat(stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * (len(chunks) - 1)
    assert (chunks[-1].choices[0].finish_reason, last.choices, len({chunk.id for chunk in chunks})) == ("stop", [], 1)
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == last.usage.prompt_tokens - 1
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("m").id]
    metrics = server.metrics()
    assert metrics["tsrun_inter_token_seconds_count"] > metrics["tsrun_time_to_first_token_seconds_count"] >= 2
    assert metrics["tsrun_cached_tokens_total"] >= last.usage.prompt_tokens - 1


def test_completions_and_logprobs(server):
    choice = server.client.completions.create(model="m", prompt="1, 2, 3, 4,", stop="7", logprobs=2).choices[0]
    assert (choice.text, choice.finish_reason, choice.logprobs.text_offset[:3]) == (" 5, 6, ", "stop", [0, 1, 2])
    assert choice.logprobs.token_logprobs == [max(top.values()) for top in choice.logprobs.top_logprobs]
    chunks = list(server.chat(logprobs=True, top_logprobs=2, stream=True, extra_body={"regex": "龘你好"}))
    entries = [entry for chunk in chunks[:-1] for entry in chunk.choices[0].logprobs.content]
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "龘你好<|im_end|>"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "龘你好"
    assert {len(entry.top_logprobs) for entry in entries} == {2}


def test_tools_and_schemas_with_openai(server):
    completions = server.client.chat.completions
    assert isinstance(
        completions.parse(model="m", messages=FRANCE, response_format=City).choices[0].message.parsed, City
    )
    options = {"tools": [openai.pydantic_function_tool(City)], "tool_choice": "required", "parallel_tool_calls": False}
    with completions.stream(model="m", messages=FRANCE, **options) as stream:
        choice = stream.get_final_completion().choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name, type(call.function.parsed_arguments)) == (
        "tool_calls",
        "City",
        City,
    )
    assert server.chat(max_tokens=5, **options).choices[0].finish_reason == "length"


def test_langchain(server):
    model = ChatOpenAI(model="m", base_url=server.url, api_key=KEY, max_tokens=60)
    messages = [HumanMessage("What is the weather in Rome?")]
    for method in ("json_schema", "function_calling"):
        assert isinstance(model.with_structured_output(City, method=method).invoke(messages), City)
    first, *rest = model.bind_tools([weather], tool_choice="weather").stream(messages)
    [call] = (asked := sum(rest, first)).tool_calls
    answer = model.bind_tools([weather]).invoke([*messages, asked, weather.invoke(call)], max_tokens=8)
    assert answer.usage_metadata["input_token_details"]["cache_read"] > 80


@pytest.mark.parametrize(
    ("changes", "status", "words"),
    [
        ({"model": "other"}, 404, "model_not_found"),
        ({"n": 2}, 400, "n is not supported"),
        ({"messages": []}, 400, "messages is missing"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "images"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "Unicode"),
        ({"messages": [{"role": "user", "content": "a " * 9000}]}, 400, "context_length_exceeded"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"function": 1}]}]}, 400, "tool call in message 0"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"logprobs": True, "top_logprobs": 21}, 400, "0 to 20"),
        ({"logit_bias": {"-1": 1}}, 400, "logit_bias"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"tools": [{"type": "function"}]}, 400, "tool 0"),
        ({"regex": "("}, 400, "cannot be enforced"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "cat"}}}}, 400, "enforced"),
        ({"regex": "a" * 300_000}, 400, "the limit is 262144"),
        ({"user": "a" * 2**20}, 413, "body_too_large"),
    ],
)
def test_bad_requests_are_refused_before_the_stream(server, changes, status, words):
    body = json.dumps({"model": "m", "messages": FRANCE, "stream": True} | changes)
    response = server.http.post("v1/chat/completions", content=body)
    assert (response.status_code, set(response.json()["error"])) == (status, {"message", "type", "param", "code"})
    assert words in response.text


def test_the_key_guards_all_but_health(server):
    assert server.url.startswith("http://127.0.0.1:")
    statuses = [
        server.http.get(path, headers={"authorization": "Bearer x"}) for path in ("v1/models", "metrics", "health")
    ]
    assert [response.status_code for response in statuses] == [401, 401, 200]
    assert server.http.post("v1/completions", content="[").json()["error"]["code"] == "invalid_json"
    assert server.http.get("v1/embeddings").json()["error"]["code"] == "unknown_route"


@pytest.mark.parametrize("target", ["host", "h100"])
def test_a_thousand_streams_of_which_a_tenth_leave(tiny_server, target):
    async def client(index):
        leaves = index % 10 == 0
        body = ENDLESS | {"prompt": [index % 300] * 70, "max_tokens": 4000 if leaves else 8, "stream": index % 30 > 0}
        reader, writer = await server.post(**body)
        if leaves and index % 30 == 10:
            await reader.readuntil(b"data:")
        data = b"" if leaves else await reader.read()
        writer.close()
        return leaves or (data.count(b'"text"') == 9 and b"[DONE]" in data)

    async def crowd():
        return await asyncio.gather(*map(client, range(1000)))

    with tiny_server(target=target) as server:
        assert all(asyncio.run(crowd()))
        server.settle(requests_running=0, requests_waiting=0, kv_pages_used=0)
        metrics = server.metrics()
        assert metrics["tsrun_requests_total.length"] + metrics["tsrun_requests_total.cancelled"] == 1000
        assert metrics["tsrun_generated_tokens_total"] < 100 * 4000  # those that left were not run to their ends


def test_an_onnx_target_answers_like_a_cpu_target(tiny_server):
    def complete(prompt):
        body = {"prompt": prompt, "max_tokens": 3, "temperature": 0, "logprobs": 0, "ignore_eos": True}
        return server.http.post("v1/completions", json=body).json()["choices"][0]["logprobs"]["token_logprobs"]

    answers = []
    for target in ("host", "onnx"):
        with tiny_server(target=target) as server, ThreadPoolExecutor(4) as clients:
            answers.append([*clients.map(complete, ([9] * 140 + [last] for last in range(8)))])
            assert server.metrics()["tsrun_cached_tokens_total"] >= 4 * 140
    np.testing.assert_allclose(*answers, atol=0.01)


def test_a_full_queue_refuses_and_recovers(tiny_server):
    async def fill():
        connections = [await server.post(**ENDLESS) for _ in range(66)]
        server.settle(requests_running=64, requests_waiting=2)
        refused = server.http.post("v1/completions", json=ENDLESS)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        for _, writer in connections:
            writer.close()

    with tiny_server("--max-queue", "2") as server:
        asyncio.run(fill())
        server.settle(requests_running=0, requests_waiting=0, kv_pages_used=0)
        assert server.http.post("v1/completions", json={"prompt": [1]}).status_code == 200
        assert server.http.get("v1/models", headers={"origin": "http://localhost"}).status_code == 403


@pytest.mark.parametrize(("seconds", "tokens", "ending"), [(60, 40, "[DONE]"), (0, 8000, "shutting_down")])
def test_sigterm_drains(smol, artifact, seconds, tokens, ending):
    with serving(artifact(smol), "--drain-seconds", str(seconds)) as server:
        with server.http.stream(
            "POST", "v1/completions", json=ENDLESS | {"max_tokens": tokens, "stream": True}
        ) as reply:
            server.process.send_signal(signal.SIGTERM)
            assert ending in reply.read().decode().strip().splitlines()[-1]
        assert server.process.wait() == 0
