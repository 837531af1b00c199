"""What a manifest says of a build's inputs. Files appear by their hashes and their names in the checkpoint."""

import hashlib
import logging
import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch
import yaml

from tscompile.checkpoint.conversion import OTHER_FORMS
from tscompile.checkpoint.source import SETTINGS_FILES, Location
from tscompile.checkpoint.tensors import INDEX_SUFFIX, indexed_shards
from tscompile.errors import CheckpointError
from tscompile.quant.samples import device
from tsrun.schema import Origin

log = logging.getLogger("tscompile")

CARD = "README.md"
FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)
CACHED = re.compile(r"/models--([^/]+)/snapshots/([0-9a-f]{40})$")  # a folder in the cache of Hugging Face's client
LICENCES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "LICENSE-MODEL", "NOTICE")
TOOLS = ("tscompile", "apache-tvm", "triton", "torch", "ziglang", "tokenizers", "transformers", "onnx")


def tool_versions() -> dict[str, str]:
    found = {}
    for package in TOOLS:
        try:
            found[package] = version(package)
        except PackageNotFoundError:  # a GPU build needs no TVM
            continue
    return found


def sha256(path: str | os.PathLike[str]) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_options(**files: str | os.PathLike[str] | None) -> dict[str, str]:
    return {f"{option}_sha256": sha256(path) for option, path in files.items() if path}


def arithmetic(quant: str | None) -> str:
    """What the order of torch's sums depends on, and with it a calibration's last bits."""
    if device().type == "cuda":
        return str(torch.cuda.get_device_name())
    threads = f", threads: {torch.get_num_threads()}" if quant == "int4" else ""  # which split its factorizations
    return f"{torch.backends.cpu.get_cpu_capability()} processor{threads}"


def hashes(paths: Iterable[Path], folder: Path) -> dict[str, str]:
    named = {os.path.relpath(path, folder): path for path in paths if path.is_file()}
    with ThreadPoolExecutor() as pool:
        return dict(sorted(zip(named, pool.map(sha256, named.values()), strict=True)))


def _declared_licence(card: Path) -> str | None:
    """From the YAML at the top of a model card. `other` stands for the `license_name` beside it."""
    top = FRONT_MATTER.match(card.read_text("utf-8-sig", "replace")) if card.is_file() else None
    try:
        settings = top and yaml.safe_load(top[1])
    except (yaml.YAMLError, ValueError):  # the second for a date that does not exist
        log.warning(f"The YAML at the top of {card} is invalid, so the artifact names no licence.")
        return None
    if not isinstance(settings, dict) or not (licence := settings.get("license")):
        return None
    licence = settings.get("license_name", licence) if licence == "other" else licence
    return ", ".join(map(str, licence)) if isinstance(licence, list) else str(licence)


def describe(location: Location) -> tuple[Origin, dict[str, bytes]]:
    """The record of a checkpoint that has been read, and its licence files by name."""
    folder, weights, hub = location.folder, location.weights, location.hub
    root = hub.root if hub else folder
    try:
        if hub:
            hub.download([CARD, *LICENCES])
    except CheckpointError:
        log.warning(f"The model card of {location.name} is not at hand, so the artifact may name no licence.")
    names = [*SETTINGS_FILES, *(() if (folder / "tokenizer.json").exists() else OTHER_FORMS)]
    files = [*(folder / name for name in names), *location.fetched, *([weights] if weights else [])]
    if weights and weights.name.endswith(INDEX_SUFFIX):
        files += {weights.parent / shard for shard in indexed_shards(weights).values()}
    cached = CACHED.search(str(root.resolve()))
    repository, revision = (cached[1].replace("--", "/"), cached[2]) if cached else (None, None)
    origin = Origin(
        repository=hub.repository if hub else repository,
        revision=hub.revision if hub else revision,
        licence=_declared_licence(root / CARD),
        files=hashes(files, root),
    )
    return origin, {name: (root / name).read_bytes() for name in LICENCES if (root / name).is_file()}
