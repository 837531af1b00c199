"""The CPU targets."""

from dataclasses import replace
from typing import Any

from tscompile.targets.description import Cpu, Rates

_X86_V3 = ["avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe"]
_X86_V4 = [*_X86_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"]
_ARM_V8 = ["fp", "asimd"]
_ARM_DOT = [*_ARM_V8, "crc32", "atomics", "asimdrdm", "fphp", "asimdhp", "asimddp"]

_AVX512 = Cpu(
    name="x86-64-avx512",
    summary="x86-64 with AVX-512: Skylake-SP and later",
    checked="run on hardware",
    requires={"machine": "x86_64", "features": _X86_V4},
    triple="x86_64-linux-gnu",
    llvm_cpu="x86-64-v4",
    lanes=16,
    registers=32,
    rates=Rates(70e9, {"f32": 4.5e11, "bf16": 4.5e11, "int8": 6e11}, 3e-7, 5e10, 12),
)
_AVX2 = replace(
    _AVX512,
    name="x86-64-avx2",
    summary="x86-64 with AVX2 and FMA: Haswell, Zen and later",
    requires={"machine": "x86_64", "features": _X86_V3},
    llvm_cpu="x86-64-v3",
    qemu_cpu="Haswell",
    lanes=8,
    registers=16,
    rates=replace(_AVX512.rates, operations={"f32": 2.2e11, "bf16": 2.2e11, "int8": 3e11}),
)


def _emulated(name: str, summary: str, machine: str, features: list[str], qemu_cpu: str, **changes: Any) -> Cpu:
    """A chip that was never timed. It keeps AVX2's rates, and its layouts, so that an artifact stores weights once."""
    return replace(
        _AVX2,
        name=name,
        summary=summary,
        checked="run emulated",
        evidence=f"its machine code ran whole models on several threads under qemu-{machine} -cpu {qemu_cpu}",
        requires={"machine": machine, "features": features},
        triple=f"{machine}-linux-gnu",
        qemu_cpu=qemu_cpu,
        **changes,
    )


# Fastest first.
CPUS = (
    replace(
        _AVX512,
        name="x86-64-avx512-bf16",
        summary="x86-64 with AVX-512 and its bf16 and int8 dot products: Zen 4, Sapphire Rapids and later",
        requires={"machine": "x86_64", "features": [*_X86_V4, "avx512_bf16", "avx512_vnni"]},
        llvm_features=("+avx512bf16", "+avx512vnni"),
        bf16_dot=True,
        int8_dot=True,
        rates=replace(_AVX512.rates, operations={"f32": 4.5e11, "bf16": 9e11, "int8": 1.4e12}),
    ),
    replace(
        _AVX512,
        name="x86-64-avx512-vnni",
        summary="x86-64 with AVX-512 and its int8 dot products: Cascade Lake, Ice Lake",
        requires={"machine": "x86_64", "features": [*_X86_V4, "avx512_vnni"]},
        llvm_features=("+avx512vnni",),
        int8_dot=True,
        rates=replace(_AVX512.rates, operations=_AVX512.rates.operations | {"int8": 1.4e12}),
    ),
    _AVX512,
    replace(
        _AVX2,
        name="x86-64-avx2-vnni",
        summary="x86-64 with AVX2 and its int8 dot products: Alder Lake, Sierra Forest and later",
        requires={"machine": "x86_64", "features": [*_X86_V3, "avx_vnni"]},
        llvm_features=("+avxvnni",),
        qemu_cpu="",
        int8_dot=True,
        rates=replace(_AVX2.rates, operations=_AVX2.rates.operations | {"int8": 7e11}),
    ),
    _emulated(
        "hygon-x86",
        "Hygon C86, with AVX2 and FMA",
        "x86_64",
        _X86_V3,
        "Dhyana",
        vendor="hygongenuine",
        llvm_cpu="znver1",
        llvm_features=("-sse4a",),
    ),
    _AVX2,
    _emulated(
        "aarch64-bf16",
        "Arm with bf16 and int8 dot products: Yitian 710, Graviton 3, Grace and later",
        "aarch64",
        [*_ARM_DOT, "bf16"],
        "neoverse-v1",
        llvm_cpu="generic",
        llvm_features=("+v8.2a", "+dotprod", "+bf16"),
        bf16_dot=True,
        int8_dot=True,
    ),
    _emulated(
        "kunpeng920",
        "Huawei Kunpeng 920, with Neon and int8 dot products",
        "aarch64",
        _ARM_DOT,
        "neoverse-n1",
        vendor="0x48",
        llvm_cpu="tsv110",
        llvm_features=("-fp16fml", "-complxnum", "-jsconv"),
        int8_dot=True,
    ),
    _emulated(
        "aarch64-dotprod",
        "Arm with int8 dot products: Graviton 2, Ampere Altra, Phytium D3000 and later",
        "aarch64",
        _ARM_DOT,
        "neoverse-n1",
        llvm_cpu="neoverse-n1",
        llvm_features=("-rcpc",),
        int8_dot=True,
    ),
    _emulated(
        "phytium",
        "Phytium FT-2000, D2000 and S2500, with Neon",
        "aarch64",
        _ARM_V8,
        "cortex-a72",
        vendor="0x70",
        llvm_cpu="cortex-a72",
    ),
    _emulated("aarch64", "any 64-bit Arm, with Neon", "aarch64", _ARM_V8, "cortex-a53", llvm_cpu="generic"),
    _emulated(
        "loongson-3a6000",
        "Loongson 3A5000, 3A6000 and their server parts, with LASX",
        "loongarch64",
        ["ual", "lsx", "lasx"],
        "la464",
        llvm_cpu="la464",
        llvm_features=("+d", "+lsx", "+lasx"),
        registers=32,
    ),
    _emulated(
        "xuantie",
        "XuanTie C908 and C920v2, or any RV64GC with RVV 1.0",
        "riscv64",
        ["m", "a", "f", "d", "c", "v"],
        "rv64,v=true,vlen=128,vext_spec=v1.0",
        llvm_cpu="generic-rv64",
        llvm_features=("+64bit", "+m", "+a", "+f", "+d", "+c", "+v"),
        registers=12,  # of 16 pairs; a larger tile spills, as wider vectors take aligned groups
    ),
)
