"""What each GPU's compiler makes of the kernels. No chip is needed."""

import json
import re
import subprocess
from dataclasses import replace

import pytest
import tiny
import triton

from tscompile.codegen.gpu.backend import compile_programs
from tscompile.compilation import Compilation
from tscompile.frontend import read_source
from tscompile.ir.types import Quantization, Weight
from tscompile.quant.assumed import MXFP4
from tscompile.quant.options import Prepared
from tscompile.targets import TARGETS

# The instructions of each kind of product. Other targets have the architecture and the tiling of one of these.
INSTRUCTIONS = {
    "b200": {"bf16": "UTCHMMA", "fp8": "UTCQMMA", "int8": "IDP.4A", "mxfp4": r"UTCQMMA [^;]*idesc\S* tmem"},
    "h20": {"bf16": "HGMMA", "fp8": "QGMMA", "int8": "IDP.4A"},
    "l40s": {"bf16": "HMMA.16816.F32.BF16", "fp8": "QMMA", "int8": "IDP.4A"},
    "a10": {"bf16": "HMMA.16816.F32.BF16", "int8": "IDP.4A"},
    "a100": {"bf16": "HMMA.16816.F32.BF16", "int8": "IDP.4A"},
    "mi350": {"bf16": r"v_mfma_\w+_bf16", "fp8": r"v_mfma_\w+_f8f6f4", "int8": "v_dot4", "mxfp4": r"v_mfma_scale.*:4"},
    "mi300": {"bf16": r"v_mfma_\w+_bf16", "fp8": r"v_mfma_\w+_fp8_fp8", "int8": "v_dot4"},
    "hygon-z100": {"bf16": "v_fmac?_f32", "int8": "v_dot4"},
}
QUICK = {
    "b200": ("bf16", "mxfp4"),
    "h20": ("fp8",),
    "mi350": ("bf16", "mxfp4"),
    "mi300": ("fp8",),
    "hygon-z100": ("int8",),
}
LLAMA = {"model_type": "llama", "num_hidden_layers": 2, "intermediate_size": 14336, "num_key_value_heads": 8}
SHAPES = {  # the other settings default to those of a published model
    "llama": LLAMA,
    "deepseek": {"model_type": "deepseek_v3", "num_hidden_layers": 2, "first_k_dense_replace": 0},
    "qwen3_5": {"model_type": "qwen3_5_text", "num_hidden_layers": 4},
    "v4": {"model_type": "deepseek_v4", "num_hidden_layers": 2, "num_hash_layers": 1, "compress_ratios": [4, 128]},
}
FORMATS = {
    "bf16": None,
    "fp8": Quantization("fp8"),
    "fp8-blocks": Quantization("fp8", 128, "f32"),
    "int4": Quantization("int4", 128, zeros=True),
    "int8": Quantization("int8", 128),
    "nvfp4": Quantization("fp4", 16),
    "mxfp4": MXFP4,
}


def lower(folder, name, buckets, format=None, kv_ranges=None):
    """With the large matrices in `format`. AMD's code is kept as the assembly that its code object is made from."""
    source, target = read_source(folder, None, random_weights=True), TARGETS[name]
    large = (n for n, kind in source.graph.types.items() if isinstance(kind, Weight) and min(kind.shape[-2:]) > 1024)
    coded = {n: replace(kind, quantization=format) for n in large if len((kind := source.graph.types[n]).shape) == 2}
    model = Prepared(replace(source.graph, types=source.graph.types | coded), None, kv_ranges, False)
    compilation = Compilation(source, model, replace(target, code="amdgcn") if target.backend == "hip" else target)
    for tokens in buckets:
        compilation.add_bucket(min(tokens, target.buckets[-1]))
    return compilation


def configured(folder, settings):
    (folder / "config.json").write_text(json.dumps(settings | {"dtype": "bfloat16", "max_position_embeddings": 8192}))
    return folder


def listing(code, folder):
    if not code.startswith(b"\x7fELF"):
        return code.decode()
    (folder / "k.cubin").write_bytes(code)
    command = [triton.knobs.nvidia.cuobjdump.path, "-sass", folder / "k.cubin"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("name", "product"),
    [
        pytest.param(name, product, marks=[] if product in QUICK.get(name, ()) else pytest.mark.slow)
        for name in INSTRUCTIONS
        for product in INSTRUCTIONS[name]
    ],
)
def test_products_use_the_chips_own_instructions(tmp_path, name, product):
    tokens = {"int8": 1, "mxfp4": 64}.get(product, 256)
    compilation = lower(configured(tmp_path, LLAMA), name, [tokens], FORMATS[product])
    program = next(program for program in compilation.backend.programs.values() if "unzip" in program.name)
    header, _, code = compile_programs([program], compilation.target, print)[program.symbol].partition(b"\n")
    text, about = listing(code, tmp_path), json.loads(header)
    assert re.search(INSTRUCTIONS[name][product], text)
    assert about["shared"] <= compilation.target.shared_bytes
    assert about["spilled"] == 0 and not re.search(r"\bSTL\b|scratch_store|buffer_store.*s\[0:3\]", text)
    assert product != "int8" or re.search(r"FFMA|v_(pk_)?fma", text)
    assert name == "b200" or about.get("driver", 0) <= 12000
    assert ("ACQBULK" in text) == ("dependent_launch" in compilation.target.features)
    if "UTCATOMSWS" in text:  # or the next kernel could take the tensor memory, and wait for this one for ever
        assert text.index("UTCATOMSWS") < text.index("PREEXIT")


def assert_fits(compilation, spills=False):
    compilation.fit(progress=False)
    kernels = compilation.backend.compile(lambda *_: None)[0].values()
    assert max(kernel["shared"] for kernel in kernels) <= compilation.target.shared_bytes
    hot = [kernel for kernel in kernels if kernel["schedule"].partition(" ")[0] not in ("", "rows")]
    spilling = [(kernel["name"], kernel["schedule"], kernel["spilled"]) for kernel in hot if kernel["spilled"]]
    assert hot and (spills or not compilation.target.tiling or not spilling), spilling


def test_a_kernel_that_overflows_or_spills_gets_a_lighter_schedule(tmp_path, monkeypatch):
    def compile_by_size(programs, target, progress):
        def header(program):
            sides = [int(side) for side in re.findall(r" [mn]=(\d+)", program.schedule)] or [0, 0]
            about = {"shared": program.stages << 16, "spilled": max(0, sides[0] * sides[-1] - 4096)}
            return json.dumps(about).encode() + b"\n"

        return {program.symbol: header(program) for program in programs}

    monkeypatch.setattr("tscompile.codegen.gpu.backend.compile_programs", compile_by_size)
    compilation = lower(configured(tmp_path, LLAMA), "a100", [4096])
    assert "gemm m=128 n=256 k=64 warps=8 stages=3" in str(compilation.buckets[0]["choices"])
    assert_fits(compilation)
    assert "gemm m=64 n=64 k=64 warps=8 stages=2" in str(compilation.buckets[0]["choices"])


@pytest.mark.slow
@pytest.mark.parametrize("name", INSTRUCTIONS)
@pytest.mark.parametrize("shape", SHAPES)
def test_real_shapes_fit(tmp_path, shape, name):
    assert_fits(lower(configured(tmp_path, SHAPES[shape]), name, [1, 16, 4096]))


@pytest.mark.slow
@pytest.mark.parametrize("name", INSTRUCTIONS)
@pytest.mark.parametrize("format", list(FORMATS)[1:])
def test_every_format_fits(tmp_path, format, name):
    settings = LLAMA | {"num_hidden_layers": 1}
    ranges = (lambda _: (1.0,) * 1024) if format == "int8" else None
    assert_fits(lower(configured(tmp_path, settings), name, [1, 8, 64, 4096], FORMATS[format], ranges))


@pytest.mark.slow
@pytest.mark.parametrize("name", INSTRUCTIONS)
@pytest.mark.parametrize("family", tiny.MODELS)
def test_every_family_compiles(checkpoint, family, name):
    assert_fits(lower(checkpoint(family), name, [1, 256]), spills=True)
