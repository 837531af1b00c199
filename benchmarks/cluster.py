"""A Ray cluster on this machine that reaches nothing else, and a client for the replicas on it."""

import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

# Its own processes, so that none outlives it, and its own network, which has only loopback.
SANDBOX = ["bwrap", "--dev-bind", "/", "/", "--proc", "/proc", "--unshare-net", "--unshare-pid", "--die-with-parent"]
ADDRESS = "http://127.0.0.1:8000"


def enter_sandbox():
    """Runs this program again in the sandbox, unless it is there."""
    if "IN_RAY_SANDBOX" not in os.environ:
        os.execvpe(SANDBOX[0], [*SANDBOX, *sys.orig_argv], os.environ | {"IN_RAY_SANDBOX": "1"})


@contextmanager
def cluster(cpus):
    assert "IN_RAY_SANDBOX" in os.environ and "ray" not in sys.modules
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        # Even with usage statistics off, Ray asks the clouds' metadata addresses where it is, unless this file exists.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(HOME=home, RAY_TMPDIR=home, RAY_USAGE_STATS_ENABLED="0")
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # use loopback, and seek no route to a public address
        import ray

        ray.init(address="local", num_cpus=cpus, num_gpus=0, include_dashboard=False, object_store_memory=1 << 28)
        try:
            yield
        finally:
            ray.shutdown()


def deploy(**arguments):
    """With the documented command."""
    from ray import get_runtime_context, serve

    serve.shutdown()
    command = [Path(sys.executable).with_name("serve"), "run", "--non-blocking", "tsrun.replicas.deploy:app"]
    command += ["--address", get_runtime_context().gcs_address, *(f"{key}={value}" for key, value in arguments.items())]
    subprocess.run(command, check=True)


def replicas():
    """The process id of each running replica."""
    from ray.serve.context import _get_global_client

    details = _get_global_client().get_serve_details()["applications"]["default"]["deployments"]["Replica"]
    return [replica["pid"] for replica in details["replicas"] if replica["state"] == "RUNNING"]


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def post(body, path="/v1/chat/completions", **headers):
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    request = urllib.request.Request(ADDRESS + path, data, {"Content-Type": "application/json"} | headers)
    try:
        return urllib.request.urlopen(request, timeout=180)
    except urllib.error.HTTPError as error:
        return error


def converse(model, system, questions, max_tokens):
    """Yields the usage of each turn."""
    messages = [{"role": "system", "content": system}]
    for question in questions:
        messages.append({"role": "user", "content": question})
        reply = json.load(post({"model": model, "messages": messages, "max_tokens": max_tokens, "temperature": 0}))
        messages.append(reply["choices"][0]["message"])
        yield reply["usage"]


def hit_rate(usages):
    return sum(u["prompt_tokens_details"]["cached_tokens"] for u in usages) / sum(u["prompt_tokens"] for u in usages)
