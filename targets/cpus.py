"""The CPU targets."""

from dataclasses import replace

from tscompile.targets.description import Cpu, Rates

_X86_V3 = ["avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe"]
_X86_V4 = [*_X86_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"]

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
    _AVX512,
    replace(
        _AVX512,
        name="x86-64-avx2",
        summary="x86-64 with AVX2 and FMA: Haswell, Zen and later",
        requires={"machine": "x86_64", "features": _X86_V3},
        llvm_cpu="x86-64-v3",
        lanes=8,
        registers=16,
        rates=replace(_AVX512.rates, operations={"f32": 2.2e11, "bf16": 2.2e11, "int8": 3e11}),
    ),
)
