"""Other programs that tests run. Servers listen on loopback."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

import pytest

TOOLS = ("actionlint", "bwrap", "busybox", "docker-registry", "skopeo", "umoci")

needs_tools = pytest.mark.skipif(
    not (os.environ.get("CI") or all(map(shutil.which, TOOLS))), reason="needs the programs that .ci/run installs"
)


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout.decode()


@contextmanager
def listening(command):
    """Starts `command(port)`, and gives its address once it accepts connections."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    with subprocess.Popen(command(port)) as process:
        try:
            for _ in range(600):
                assert process.poll() is None
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


def registry(folder):
    def command(port):
        storage = {"filesystem": {"rootdirectory": str(folder / "registry")}}
        settings = {"version": "0.1", "storage": storage, "http": {"addr": f"127.0.0.1:{port}"}}
        (folder / "registry.yml").write_text(json.dumps(settings))
        return ["docker-registry", "serve", folder / "registry.yml"]

    return listening(command)
