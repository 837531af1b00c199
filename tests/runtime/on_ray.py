"""Tests on a real Ray cluster. test_replicas.py runs them in a sandbox."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import openai
import pytest
from cluster import ADDRESS, cluster, converse, deploy, hit_rate, post, replicas, wait_until

TINY = Path(__file__).parents[1] / "fixtures/format-1/avx2.tsa"
EXPECTED = json.loads(TINY.with_name("expected.json").read_bytes())
ASK = {"model": "tiny", "messages": EXPECTED["messages"], "max_tokens": 8, "temperature": 0}
REPLY = EXPECTED["avx2"]["text"]


@pytest.fixture(scope="module", autouse=True)
def ray():
    with cluster(cpus=3):
        yield


@pytest.fixture(scope="module")
def real():
    """A model that is slow enough for a reply to be caught under way."""
    return {"artifact": os.environ["SMOL_ARTIFACT"], "model_name": "smol"}


def long_request(number=0, **options):
    return {"model": "smol", "prompt": f"{number}", "max_tokens": 7000, "ignore_eos": True, "stream": True} | options


@contextmanager
def streams(count):
    opened = [post(long_request(number), "/v1/completions") for number in range(count)]
    yield opened
    for response in opened:
        response.close()


def cpu_seconds(process):
    return sum(map(int, Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[11:13])) / 100


def is_busy(process):
    before = cpu_seconds(process)
    time.sleep(2)
    return cpu_seconds(process) - before > 0.15


def test_the_api_is_that_of_one_server(monkeypatch):
    monkeypatch.setenv("TSRUN_API_KEY", "made-up")
    deploy(artifact=TINY, max_body="10KB")
    client = openai.OpenAI(base_url=f"{ADDRESS}/v1", api_key="made-up", max_retries=0)
    assert [model.id for model in client.models.list()] == ["tiny"]
    assert client.chat.completions.create(**ASK).choices[0].message.content == REPLY
    chunks = client.chat.completions.create(**ASK, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == REPLY
    assert (post(ASK).status, post(None, "/health").status) == (401, 200)
    for body, status in ((b"{", 400), (b"[]", 400), (ASK | {"model": "other"}, 404), (bytes(20000), 413)):
        response = post(body, Authorization="Bearer made-up")
        assert (response.status, "message" in json.load(response)["error"]) == (status, True)


def test_conversations_return_to_their_replica(real):
    def rate(routing):
        deploy(**real, min_replicas=2, routing=routing)
        talks = [converse("smol", "Be brief.", [f"Talk {n}. " + "Why? " * 100, "And?"], 4) for n in range(3)]
        for talk in talks:
            next(talk)
        return hit_rate([next(talk) for talk in talks])

    assert rate("prefix") > 0.75 > 0.25 > rate("round_robin")


def test_a_killed_replica_breaks_only_its_streams(real):
    def ending(response):
        return json.loads(response.read().decode().strip().rpartition("data: ")[2])

    deploy(**real, min_replicas=2)
    victim, survivor = replicas()
    with streams(4) as opened, ThreadPoolExecutor(16) as pool:
        whole = [pool.submit(post, long_request(n, stream=False, max_tokens=60), "/v1/completions") for n in range(4)]
        endings = [pool.submit(ending, response) for response in opened]
        time.sleep(0.5)
        os.kill(victim, signal.SIGKILL)
        after = [post(ASK | {"model": "smol"}).status for _ in range(8)]
        assert after + [request.result().status for request in whole] == [200] * 12
        wait_until(lambda: sum(future.done() for future in endings) >= 2)
        assert [future.result()["error"]["code"] for future in endings if future.done()] == ["replica_lost"] * 2
        wait_until(lambda: len(set(replicas()) - {victim}) == 2)
        os.kill(survivor, signal.SIGKILL)  # ends the other streams


def test_replicas_follow_the_load_and_stop_for_clients_that_leave(real):
    deploy(**real, min_replicas=0, max_replicas=2, target_requests=2, idle_seconds=15)
    assert replicas() == []
    with streams(5):
        (first,) = replicas()[:1]
        wait_until(lambda: len(replicas()) == 2)
        assert is_busy(first)
    wait_until(lambda: not is_busy(first), 12)
    wait_until(lambda: replicas() == [])


def test_an_overflow_is_refused(real):
    deploy(**real, max_queue=1)
    with streams(64) as opened, ThreadPoolExecutor() as pool:
        extra = [pool.submit(post, ASK | {"model": "smol"}) for _ in range(3)]
        wait_until(lambda: sum(request.done() for request in extra) == 2)
        opened[0].close()
        assert sorted(request.result().status for request in extra) == [200, 429, 429]
