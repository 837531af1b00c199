"""Arm, LoongArch, RISC-V and Hygon: their machine code is read, and run under qemu."""

import ctypes
import io
import json
import re
import subprocess
import time
import zipfile
from dataclasses import replace

import deepseek_v4
import numpy as np
import pytest
import tiny
import torch
from elftools.elf.elffile import ELFFile
from typer.testing import CliRunner

import tsrun
from tscompile.cli import app
from tscompile.codegen.cpu import LINK, isa, run_tool, tir, vectors
from tscompile.codegen.cpu.compiler import compile_functions
from tscompile.codegen.cpu.emulator import open_emulated
from tscompile.errors import BuildError
from tscompile.source_model import reference_logits
from tscompile.targets import TARGETS
from tscompile.verify import load_emulated
from tsrun.artifact import Artifact
from tsrun.devices import cpu_shortfall
from tsrun.model import Model
from tsrun.text.tokenizer import Tokenizer

# Patterns for the barrier's release and acquire, for float products, and for products of bytes.
INSTRUCTIONS = {
    "kunpeng920": ("ldaddal", "ldar", r"fmla\sv\d+\.4s", "sdot"),
    "phytium": ("stlxr", "ldar", r"fmla\sv\d+\.4s", "sadalp"),
    "loongson-3a6000": ("amadd_db", r"dbar\s20", "xvfmadd", "xvmaddwod"),
    "xuantie": ("amoadd.w.aqrl", r"fence\sr, rw", "vfmacc.vf", "vwmacc.vx"),
    "hygon-x86": ("lock", "pause", r"vfmadd\d+ps\s.*ymm", r"vpmaddubsw\s.*ymm"),
    "aarch64-bf16": ("ldaddal", "ldar", "bfdot", "sdot"),
    "aarch64-dotprod": ("ldaddal", "ldar", r"fmla\sv\d+\.4s", "sdot"),
    "aarch64": ("stlxr", "ldar", r"fmla\sv\d+\.4s", "sadalp"),
}
CHIPS = [pytest.param(name, marks=[pytest.mark.slow] * name.startswith("aarch64")) for name in INSTRUCTIONS]
INT8 = {"quant": "int8", "calibrate": False, "max_context": 64}


@pytest.fixture
def small(checkpoint):
    return checkpoint("llama", num_hidden_layers=1)


def test_every_emulated_target_is_tested():
    assert set(INSTRUCTIONS) == {name for name, target in TARGETS.items() if "qemu" in target.evidence}


@pytest.mark.parametrize("target", CHIPS)
def test_machine_code_is_read_and_run(small, artifact, tmp_path, target):
    path, ids = artifact(small, target, **INT8), tiny.tokens(40)
    code = zipfile.ZipFile(path).read(f"code/{target}.so")
    (tmp_path / "code.so").write_bytes(code)
    listing = subprocess.check_output(["llvm-objdump-19", "-d", tmp_path / "code.so"], text=True)
    assert [pattern for pattern in INSTRUCTIONS[target] if not re.search(rf"\t{pattern}", listing)] == []
    for segment in ELFFile(io.BytesIO(code)).iter_segments("PT_LOAD"):
        assert segment["p_align"] == 65536 and (segment["p_vaddr"] - segment["p_offset"]) % 65536 == 0

    opened, expected = Artifact(path), reference_logits(small, ids)
    device, _ = open_emulated(opened, opened.manifest["targets"][0], threads=3)
    with Model(opened, Tokenizer(opened), target, device) as model:
        assert tiny.error(model.logits(ids), expected) < 0.03
        time.sleep(0.3)  # the workers go to sleep, and the next step has to wake them
        assert tiny.error(model.logits(ids, [38, 39], stepwise=True), expected[38:]) < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("target", INSTRUCTIONS)
@pytest.mark.parametrize("name", [*tiny.MODELS, "deepseek_v4"])
def test_every_family(checkpoint, load, tmp_path, name, target):
    folder = checkpoint(name) if name in tiny.MODELS else deepseek_v4.save(tmp_path)
    model, ids = load(folder, target, max_context=256), tiny.tokens(140)
    expected, limit = reference_logits(folder, ids), 2e-2 if target == "aarch64-bf16" else 6e-3
    assert tiny.error(model.logits(ids, [3, 139]), expected[[3, 139]]) < limit
    assert tiny.error(model.logits(ids[:20]), expected[:20]) < limit
    assert tiny.error(model.logits(ids, [127, 128], stepwise=True), expected[127:129]) < limit


@pytest.mark.slow
@pytest.mark.parametrize("target", ["kunpeng920", "loongson-3a6000", "xuantie"])
def test_quantized_experts_agree_with_x86(checkpoint, load, target):
    folder, ids = checkpoint("qwen3_moe"), tiny.tokens(20)
    model, native = (load(folder, name, **INT8 | {"quant": "int4"}) for name in (target, "x86-64-avx2"))
    for stepwise in (False, True):
        found, expected = (one.logits(ids, stepwise=stepwise) for one in (model, native))
        assert tiny.error(found, torch.from_numpy(expected)) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("target", INSTRUCTIONS)
def test_8_bit_cache(small, load, target):
    model, ids = load(small, target, kv_dtype="int8", max_context=256), tiny.tokens(70)
    assert tiny.error(model.logits(ids, [9, 69]), reference_logits(small, ids)[[9, 69]]) < 0.05


def test_rvv_code_runs_with_wider_registers(small, artifact, monkeypatch):
    path, ids, target = artifact(small, "xuantie", **INT8), tiny.tokens(20), TARGETS["xuantie"]
    monkeypatch.setitem(TARGETS, "xuantie", replace(target, qemu_cpu=target.qemu_cpu.replace("128", "256")))
    with load_emulated(path) as model:
        assert tiny.error(model.logits(ids), reference_logits(small, ids)) < 0.03


def test_verify_says_what_it_executed(small, artifact):
    path = artifact(small, "kunpeng920", **INT8)
    result = CliRunner().invoke(app, ["verify", str(path), "--against", str(small), "--emulate", "--json"])
    verdict = json.loads(result.stdout)
    assert verdict["passed"] and "threads under `qemu-aarch64 -cpu neoverse-n1`" in verdict["executed"]
    with pytest.raises(tsrun.HardwareError, match="needs a processor of type aarch64"):
        tsrun.load(path)


def test_failures_of_the_emulator_are_explained(small, artifact, monkeypatch):
    path = artifact(small, "kunpeng920", **INT8)
    monkeypatch.setitem(TARGETS, "kunpeng920", replace(TARGETS["kunpeng920"], qemu_cpu="cortex-a72"))
    with load_emulated(path) as model, pytest.raises(tsrun.HardwareError, match="Illegal instruction"):
        model.logits([1, 2, 3])
    monkeypatch.setenv("PATH", "")
    with pytest.raises(BuildError, match="needs qemu-aarch64"):
        load_emulated(path)


def on_this_machine(folder, function, values, dtype, target="x86-64-avx2", lanes=8):
    """Applies a function of vectors to an array."""
    results = np.zeros(len(values), dtype)
    names = {np.dtype(stored): name for name, stored in tir.STORAGE.items()}

    def body(memory):
        with tir.loop(len(values) // lanes) as part:
            memory["y"].store(part * lanes, function(tir.let(memory["x"].load(part * lanes, lanes))))

    parameters = {"x": names[values.dtype], "y": names[results.dtype]}
    code = compile_functions(lambda: [tir.function("apply", parameters, "", body)], TARGETS[target])
    (path := folder / f"{len(list(folder.iterdir()))}.so").write_bytes(run_tool(LINK, {"apply.o": code}))
    ctypes.CDLL(str(path)).apply(*(ctypes.c_void_p(array.ctypes.data) for array in (values, results)))
    return results


def test_f16_in_software_is_exact(tmp_path):
    halves, machine = np.arange(65536, dtype=np.uint16).view(np.float16), isa.ISAS["riscv64"]
    exact = halves.astype(np.float32)
    np.testing.assert_array_equal(on_this_machine(tmp_path, machine.widen_f16, halves, np.float32), exact)
    with np.errstate(all="ignore"):
        ties = exact / 2 + np.roll(exact, 1) / 2
        noise = np.random.default_rng(0).integers(2**32, size=65536, dtype=np.uint32).view(np.float32)
        values = np.concatenate([exact, ties, np.nextafter(ties, 0), noise, np.full(8, 65520, np.float32)])
        expected = values.astype(np.float16)
    np.testing.assert_array_equal(on_this_machine(tmp_path, machine.narrow_f16, values, np.float16), expected)


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_every_fp8_code_becomes_its_bf16(tmp_path, machine):
    if shortfall := cpu_shortfall(TARGETS["x86-64-avx512"].requires):
        pytest.skip(shortfall)

    def convert(codes):
        portable = isa.Isa.shrunk_fp8_as_bf16(isa.ISAS["x86_64"], codes)
        return tir.reinterpret(
            "uint16x32", portable if machine == "aarch64" else isa.current().shrunk_fp8_as_bf16(codes)
        )

    codes = torch.arange(256).to(torch.int8)
    exact = codes.view(torch.float8_e4m3fn).float()
    found = torch.from_numpy(on_this_machine(tmp_path, convert, codes.numpy(), np.uint16, "x86-64-avx512", 32))
    assert torch.equal((found.view(torch.bfloat16).float() * isa.FP8_SHRINK)[exact.isfinite()], exact[exact.isfinite()])


def test_coarse_powers_of_two(tmp_path):
    x = np.linspace(-100, 20, 4096, dtype=np.float32)
    found = on_this_machine(tmp_path, lambda x: vectors.bounded_exp2(x, coarse=True), x, np.float32)
    assert abs(found / np.exp2(x.astype("f8")) - 1).max() < 1e-4


def test_elementary_functions(tmp_path):
    rng = np.random.default_rng(0)
    angles, small = (rng.random(4096) * 10 ** rng.uniform(-3, 7, 4096)).astype("f4"), rng.random(4096, np.float32) ** 4
    for function, values, exact in (
        (vectors.sine, angles, np.sin),
        (lambda x: vectors.sine(x, 0.5), angles, np.cos),
        (vectors.log1p, small, np.log1p),
    ):
        assert abs(on_this_machine(tmp_path, function, values, np.float32) - exact(values.astype("f8"))).max() < 2e-7
