"""Timing and reporting that the benchmarks share."""

import ctypes
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from engines import QUESTION, THREADS

TSRUN, TSCOMPILE = [sys.executable, "-m", "tsrun"], [sys.executable, "-m", "tscompile"]
# pip compiles what it installs, but some images strip the bytecode; the first, untimed run puts it here.
WITH_BYTECODE = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{tempfile.gettempdir()}/bytecode"}


def prompt(length):
    return random.choices(range(100, 30000), k=length)


def interleaved(cases, rounds):
    """Runs the cases in turn, once to warm up and then `rounds` times, so that drift hits them all alike."""
    results = [{name: case() for name, case in cases.items()} for _ in range(rounds + 1)][1:]
    return {name: [result[name] for result in results] for name in cases}


def read_bandwidth(size, passes=16):
    """The result gives the bytes a second that all threads read, with the C library's vectorised search for a byte."""
    search, parts = ctypes.CDLL(None).memchr, np.array_split(np.ones(size, np.uint8), THREADS)

    def read(part):
        for _ in range(passes):
            search(ctypes.c_void_p(part.ctypes.data), 0, ctypes.c_size_t(len(part)))

    def measure():
        with ThreadPoolExecutor(THREADS) as pool:
            start = time.perf_counter()
            list(pool.map(read, parts))
            return passes * size / (time.perf_counter() - start)

    return measure


def first_output(command):
    """Seconds from starting a process to the first byte that it prints."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=WITH_BYTECODE) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
    assert process.returncode == 0, command
    return seconds


def engine_start(name, path):
    return first_output([sys.executable, Path(__file__).with_name("engines.py"), name, path])


def command_start(path, *options):
    return first_output([*TSRUN, "generate", path, QUESTION, "--max-tokens", "4", *options])


def report(title, results, unit=1.0):
    """Prints each median with its range, and the first case's median ratio to it."""
    print(f"\n{title}")
    ours = next(iter(results.values()))
    for name, values in results.items():
        ratio = statistics.median(a / b for a, b in zip(ours, values, strict=True))
        low, middle, high = (unit * f(values) for f in (min, statistics.median, max))
        print(f"  {name:28}{middle:10.4g}   ({low:.4g} to {high:.4g})   ratio {ratio:.2f}", flush=True)
