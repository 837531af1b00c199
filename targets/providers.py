"""The targets that an execution provider of onnxruntime compiles."""

from dataclasses import replace

from tscompile.targets.description import Provider, Rates

ASCEND = Provider(
    name="ascend910b",
    summary="Huawei Ascend 910B, through onnxruntime's CANN provider",
    checked="run emulated",
    evidence="its ONNX graphs ran whole models on onnxruntime's CPU provider; CANN has never compiled them",
    requires={"provider": "CANNExecutionProvider"},
    memory=64 << 30,
    rates=Rates(1e12, {"f32": 7e13, "bf16": 2.5e14}, 1e-5, 1e12, 1),  # round guesses
)
ANY_PROVIDER = replace(
    ASCEND,
    name="onnx",
    summary="any execution provider of onnxruntime",
    evidence="its ONNX graphs ran whole models on onnxruntime's CPU provider, and on no other",
    requires={},
    memory=0,
)
