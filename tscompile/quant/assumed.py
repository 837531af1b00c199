"""The format that a quantized checkpoint's settings imply for each matrix, when there are no tensors to look at."""

import re
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase

from tscompile.checkpoint.config import Config
from tscompile.errors import CheckpointError
from tscompile.ir.types import DType, Quantization, largest_group
from tscompile.quant.stored import METHODS
from tscompile.quant.stored_matrix import INTEGERS

Formats = Callable[[str, int], Quantization | None]  # of a module, given its columns

EXCLUSIONS = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules")
# No tool quantizes these unless it is told to.
PLAIN = re.compile(
    r"(.*\.)?(lm_head|embed_tokens|wte|wpe|gate|shared_expert_gate|in_proj_[ab]|compressor\..*(?<!q_b_proj))"
)
NVFP4, MXFP4 = Quantization("fp4", 16), Quantization("fp4", 32, "bf16", mx=True)


def _patterns(settings: Config, name: str, default: list[str]) -> list[str]:
    if not isinstance(patterns := settings.get(name, default), list):
        settings.refuse(name, "it must be a list of modules")
    return list(map(str, patterns))


def _matches(module: str, text: str) -> bool:
    """Tools name modules by a regular expression, a wildcard, or some of the parts of their name."""
    if text.startswith("re:"):
        try:
            return re.match(text[3:], module) is not None
        except re.error as error:
            raise CheckpointError(f"in the quantization settings, {text!r} is invalid: {error}. Mend it.") from None
    return text == "Linear" or fnmatchcase(module, text) or f".{text}." in f".{module}."


def _grouped(format: Quantization, size: int, columns: int) -> Quantization:
    """One group a row needs no scales beside the row's, unless it has zero points."""
    group = largest_group(size, columns) if 0 < size < columns else largest_group(columns) * format.zeros
    return replace(format, group=group) if group else Quantization(format.element)


def _by_scheme(settings: Config, module: str, columns: int) -> Quantization | None:
    for group in map(Config, settings.section("config_groups").values()):
        if any(_matches(module, target) for target in _patterns(group, "targets", ["Linear"])) and group.get("weights"):
            scheme = Config(group.section("weights"))
            bits = scheme.integer("num_bits", 8)
            size = scheme.get("block_structure", [0, scheme.get("group_size", 0)])[1]
            if scheme.get("type", "int") == "int":
                return _grouped(Quantization(INTEGERS[bits], zeros=not scheme.flag("symmetric", True)), size, columns)
            if bits == 4:
                return MXFP4 if size == MXFP4.group else NVFP4
            return _grouped(Quantization("fp8"), size, columns)
    return None


def _by_rules(settings: Config, module: str, columns: int) -> Quantization | None:
    """GPTQ and AWQ. The first rule of `dynamic` that matches gives a module other settings, or with `-:` none."""
    rules = Config(settings.section("dynamic"), f"dynamic of {settings.origin}")
    if rule := next((rule for rule in rules.values if _matches(module, f"re:{re.sub('^[+-]:', '', rule)}")), None):
        if rule.startswith("-:"):
            return None
        settings = Config({**settings.values, **rules.section(rule)}, rules.origin)
    is_awq = settings.get("quant_method") == "awq"
    zeros = settings.flag("zero_point", True) if is_awq else not settings.flag("sym", True)
    element = INTEGERS.get(settings.integer("bits", 4), "int4")
    return _grouped(Quantization(element, zeros=zeros), settings.integer("group_size", 128, least=-1), columns)


def _format(settings: Config, module: str, columns: int) -> Quantization | None:
    match settings.get("quant_method"):
        case "fp8":
            if settings.get("expert_dtype") == "fp4" and ".experts." in module:
                return MXFP4
            scale: DType = "bf16" if settings.get("scale_fmt") == "ue8m0" else "f32"
            return _grouped(Quantization("fp8", scale=scale), settings.get("weight_block_size", [0, 0])[1], columns)
        case "gptq" | "awq":
            return _by_rules(settings, module, columns)
        case "modelopt" if not settings.get("config_groups"):
            scope = settings.section("quantized_layers").get(module, settings.values)
            return {"FP8": Quantization("fp8"), "FP4": NVFP4}.get(str(scope.get("quant_algo"))[-3:])
    return _by_scheme(settings, module, columns)


def assumed_formats(settings: Config | None) -> Formats:
    if settings is None:
        return lambda module, columns: None
    settings.choice("quant_method", METHODS)(settings)  # refuses what a real checkpoint would be refused for
    excluded = [pattern for name in EXCLUSIONS for pattern in _patterns(settings, name, [])]
    named = settings.section("quantized_layers")

    def format_of(module: str, columns: int) -> Quantization | None:
        if (PLAIN.fullmatch(module) and module not in named) or any(_matches(module, rule) for rule in excluded):
            return None
        return _format(settings, module, columns)

    return format_of
