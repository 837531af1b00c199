"""`host` and the check at load, on the fields of /proc/cpuinfo that each kind of machine has."""

import os
from types import SimpleNamespace

import pytest

from tscompile import targets
from tsrun.devices import cpu_shortfall, processor

ARM = "Features\t: fp asimd evtstrm aes pmull sha1 sha2 crc32 cpuid {}\nCPU implementer\t: {}\n"
DOT = "atomics fphp asimdhp asimdrdm asimddp"
X86 = "vendor_id\t: {}\nflags\t\t: fpu sse2 fma movbe avx f16c sse4a bmi1 avx2 bmi2\n"
RISCV = "isa\t\t: {}\nmvendorid\t: 0x5b7\nmarchid\t\t: {}\n"


@pytest.mark.parametrize(
    ("machine", "info", "expected"),
    [
        ("aarch64", ARM.format(f"{DOT} jscvt fcma asimdfhm", "0x48"), "kunpeng920"),
        ("aarch64", ARM.format("", "0x70"), "phytium"),
        ("aarch64", ARM.format(DOT, "0x70"), "aarch64-dotprod"),
        ("aarch64", ARM.format(f"{DOT} sve i8mm bf16", "0x41"), "aarch64-bf16"),
        ("aarch64", ARM.format("", "0x41"), "aarch64"),
        ("x86_64", X86.format("HygonGenuine"), "hygon-x86"),
        ("x86_64", X86.format("AuthenticAMD"), "x86-64-avx2"),
        ("x86_64", X86.format("GenuineIntel").replace("avx2", "avx2 avx_vnni"), "x86-64-avx2-vnni"),
        ("loongarch64", "ISA\t: loongarch64\nFeatures\t\t: cpucfg lam ual fpu lsx lasx crc32\n", "loongson-3a6000"),
        ("loongarch64", "features\t\t: cpucfg lam ual fpu lsx lasx\n", "loongson-3a6000"),
        ("loongarch64", "Features\t\t: cpucfg lam ual fpu lsx\n", "needs lasx"),
        ("riscv64", RISCV.format("rv64imafdcv_zicsr_zba", "0x8000000009140d00"), "xuantie"),
        ("riscv64", RISCV.format("rv64imafdc_svpbmt_xtheadvector", "0x0"), "needs RVV 1.0"),
        ("riscv64", RISCV.format("rv64imafdcv", "0x0"), "needs RVV 1.0"),
        ("riscv64", "isa\t: rv64imafdcvsu\nvector version\t: 0.7.1\n", "needs RVV 1.0"),
    ],
)
def test_host(monkeypatch, tmp_path, machine, info, expected):
    (tmp_path / "cpuinfo").write_text("".join(f"processor\t: {core}\n{info}\n" for core in range(2)))
    monkeypatch.setattr(processor, "CPUINFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(machine=machine))
    if expected in targets.TARGETS:
        assert targets.find("host").name == expected
    else:
        assert targets.host() is None
        nearest = targets.find("xuantie" if machine == "riscv64" else "loongson-3a6000")
        assert cpu_shortfall(nearest.requires).startswith(expected)
