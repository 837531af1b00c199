import json
import os
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest

from tsrun.replicas import affinity
from tsrun.replicas.affinity import Affinity, prefixes

IDLE = dict.fromkeys("abc", 0)


def chat(*turns):
    return {
        "messages": [{"role": "system", "content": "Rules\n" * 900}, *({"role": "user", "content": t} for t in turns)]
    }


def route(table, body, loads=IDLE):
    keys = prefixes(json.dumps(body).encode())
    table.remember(keys, replica := table.rank(keys, loads)[0])
    return replica


@pytest.mark.parametrize(
    "turn",
    [
        lambda talk, count: chat(*[f"问题 {talk}"] * count),
        lambda talk, count: chat("\n".join([f"step {talk}"] * count)),
        lambda talk, count: {"prompt": f"Q: {talk}\nA: yes\n" * count + "A:"},
        lambda talk, count: {"prompt": [7] * 50 + [talk] * 37 * count},
    ],
)
def test_conversations_spread_and_then_stay(turn):
    table = Affinity()
    homes = [route(table, turn(talk, 1)) for talk in range(6)]
    assert Counter(homes) == dict.fromkeys("abc", 2)
    for count in (2, 3):
        assert [route(table, turn(talk, count), IDLE | {homes[talk]: 5}) for talk in range(5, -1, -1)] == homes[::-1]


def test_a_conversation_leaves_a_replica_that_is_swamped_or_gone():
    table = Affinity()
    assert route(table, chat("x"), {"a": 0, "b": 1}) == "a"
    assert route(table, chat("x", "y"), {"a": 40, "b": 1}) == "b"
    assert route(table, chat("x", "y", "z"), {"a": 0, "b": 1}) == "b"
    assert route(table, chat("x", "y", "z", "w"), {"a": 1, "c": 0}) == "a"  # which has the first turn


def test_the_oldest_conversation_is_forgotten(monkeypatch):
    monkeypatch.setattr(affinity, "MOST_REMEMBERED", 2)
    table = Affinity()
    for text in "xyz":
        route(table, chat(text), {"a": 0})
    assert [route(table, chat(text, "more"), {"a": 1, "b": 0}) for text in "zx"] == ["a", "b"]


@pytest.mark.parametrize("body", [b"", b"\xff", b"[]", b"{}", b'{"messages": [1]}', b'{"messages": 1}', b"[" * 9999])
def test_a_faulty_request_is_left_for_a_replica_to_refuse(body):
    assert prefixes(body) == []


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("ray"), reason="needs the ray extra")
def test_on_a_ray_cluster(smol, artifact):
    script = "import cluster, pytest, sys; cluster.enter_sandbox(); sys.exit(pytest.main(sys.argv[1:]))"
    path = [str(Path(__file__).parents[2] / "benchmarks"), *filter(None, [os.environ.get("PYTHONPATH")])]
    model = artifact(smol, quant="int4", calibrate=False)
    environment = os.environ | {"SMOL_ARTIFACT": str(model), "PYTHONPATH": os.pathsep.join(path)}
    command = [sys.executable, "-c", script, Path(__file__).with_name("on_ray.py"), "--noconftest", "-x"]
    subprocess.run(command, env=environment, check=True)
