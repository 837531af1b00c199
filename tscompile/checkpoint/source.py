"""Finds a model's files, downloading from Hugging Face or ModelScope only those that a build reads."""

import glob
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from tscompile.checkpoint.conversion import OTHER_FORMS
from tscompile.checkpoint.files import brief
from tscompile.checkpoint.pickled import Pickled
from tscompile.checkpoint.tensors import INDEX_SUFFIX, Safetensors, TensorFiles, indexed_shards
from tscompile.errors import BuildError, CheckpointError

# The usual names of the weights, best first.
MODEL_FILES = (
    *("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"),
    *("model.onnx", "onnx/model.onnx"),
)
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".onnx")
NOT_A_MODEL = re.compile(r"adapter_model|training_args|optimizer|scheduler|scaler|rng_state")
CONFIGS = ("config.json", "genai_config.json", "adapter_config.json")
TEXT_FILES = ("generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
SETTINGS_FILES = (*CONFIGS, *TEXT_FILES, *TEMPLATE_FILES.values(), *QUANTIZATION_FILES)
COMMIT = re.compile(r"[0-9a-f]{40}")
HUB_NAME = re.compile(r"(modelscope:)?(\w[\w.-]*(?:/\w[\w.-]*)?)((?:/\w[\w.-]*)*)", re.ASCII)

Download = Callable[[list[str]], str]  # from patterns of names to the folder that then holds those files


@dataclass(frozen=True)
class Hub:
    repository: str  # as `locate` takes it
    revision: str | None  # the commit, where the client gives it
    root: Path
    download: Download


@dataclass(frozen=True)
class Location:
    name: str
    folder: Path  # of the settings and the tokenizer
    weights: Path | None  # a file of tensors, an index of such files, or an ONNX graph
    hub: Hub | None = None
    fetched: set[Path] = field(default_factory=set, compare=False)

    @property
    def onnx(self) -> Path | None:
        return self.weights if self.weights and self.weights.suffix == ".onnx" else None

    def fetch(self, paths: Iterable[Path]) -> None:
        """Makes sure of more files of a model that is on a hub."""
        self.fetched.update(wanted := set(paths))
        if self.hub and wanted:
            self.hub.download(sorted(glob.escape(str(path.relative_to(self.hub.root))) for path in wanted))

    def tensors(self) -> TensorFiles:
        assert self.weights
        is_safetensors = self.weights.name.removesuffix(INDEX_SUFFIX).endswith(".safetensors")
        return Safetensors(self.weights) if is_safetensors else Pickled(self.weights)


def _from_hugging_face(repository: str, revision: str | None, patterns: list[str]) -> str:
    from huggingface_hub import constants, snapshot_download

    # Behind a caching mirror this is often set to years, which overflows in the client's `poll`.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)
    try:
        return str(snapshot_download(repository, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the client raises the errors of several libraries
        raise CheckpointError(
            f"{repository} is not a folder here, and the Hub did not supply it: {brief(error)} Check the name, the "
            "revision and the connection. A private or gated model needs HF_TOKEN, and HF_ENDPOINT selects a mirror."
        ) from error


def _from_modelscope(repository: str, revision: str | None, patterns: list[str]) -> str:
    try:
        from modelscope.hub.snapshot_download import snapshot_download
    except ImportError:
        raise BuildError("ModelScope's client is not installed. Run `pip install 'tscompile[modelscope]'`.") from None
    try:
        return str(snapshot_download(repository, revision=revision, allow_patterns=patterns))
    except Exception as error:  # as above
        raise CheckpointError(
            f"ModelScope did not supply {repository}: {brief(error)} Check the name, the revision and the "
            "connection. A private model needs `modelscope login`."
        ) from error


def _is_weights(path: Path) -> bool:
    return path.name.removesuffix(INDEX_SUFFIX).endswith(SUFFIXES)


def _settings_folder(file: Path) -> Path:
    """ONNX files are often published in a subfolder, with the settings above it."""
    return file.parent.parent if file.parent.name == "onnx" and not _has_settings(file.parent) else file.parent


def _has_settings(folder: Path) -> bool:
    return any((folder / name).exists() for name in CONFIGS)


def _weights_in(folder: Path, usual: tuple[str, ...]) -> Path:
    """The first of the usual names, or else the only file that could be the weights."""
    if path := next((folder / name for name in usual if os.path.lexists(folder / name)), None):
        return path
    if usual == MODEL_FILES and (folder / "adapter_config.json").exists():
        raise CheckpointError(f"{folder} is an adapter. Build its base model, with --lora {folder}.")
    found = sorted(path for path in folder.iterdir() if _is_weights(path) and not NOT_A_MODEL.match(path.name))
    found = [path for path in found if path.name.endswith(INDEX_SUFFIX)] or found
    if usual != MODEL_FILES or not found:
        raise CheckpointError(f"{folder / usual[0]} is missing, and no other file holds the weights. Download it.")
    if len(found) > 1:
        raise CheckpointError(
            f"{folder} has several files of weights and no index: {', '.join(path.name for path in found[:6])}. "
            f"Name the one to build, or download the {INDEX_SUFFIX} file of these shards."
        )
    return found[0]


def _remote(scheme: str, name: str, revision: str | None, file: str, usual: tuple[str, ...]) -> Location:
    download = partial(_from_modelscope if scheme else _from_hugging_face, name, revision)
    folder = root = Path(download([*SETTINGS_FILES]))
    if (subfolder := Path(file).parent) != Path():
        download([f"{subfolder}/{member}" for member in SETTINGS_FILES])
        folder = root / subfolder if _has_settings(root / subfolder) else root
    choices = (file,) if file and usual else usual
    weights = next((root / choice for choice in choices if Path(download([choice]), choice).exists()), None)
    if choices and not weights:
        raise CheckpointError(f"{name} has no {' or '.join(choices)}. Name the file, as in {name}/FILE.")
    hub = Hub(scheme + name, root.name if COMMIT.fullmatch(root.name) else revision, root, download)
    location = Location(name, folder, weights, hub)
    if weights and weights.name.endswith(INDEX_SUFFIX):
        location.fetch(weights.parent / shard for shard in indexed_shards(weights).values())
    if not (folder / "tokenizer.json").exists():
        location.fetch(folder / member for member in OTHER_FORMS)
    return location


def locate(
    model: str | os.PathLike[str], revision: str | None = None, usual: tuple[str, ...] = MODEL_FILES
) -> Location:
    """`model` is a folder, a file in one, or `[modelscope:]owner/name[/file]`. No `usual` names: no weights."""
    path = Path(model)
    if path.exists():
        if revision:
            raise BuildError(f"--revision selects a version on a hub, and {path} is on this machine. Leave it out.")
        if path.is_file() and not (_is_weights(path) or path.name in CONFIGS):
            raise CheckpointError(f"{path} is not a checkpoint. Give a folder, or a {', '.join(SUFFIXES)} file.")
        folder = path if path.is_dir() else _settings_folder(path.absolute())
        named = path.absolute() if path.is_file() and _is_weights(path) else None
        return Location(folder.resolve().name, folder, (named or _weights_in(folder, usual)) if usual else None)
    if isinstance(model, str) and (match := HUB_NAME.fullmatch(model)):
        scheme, repository, file = match.groups()
        if _is_weights(Path(file)) if file else "/" in repository or not _is_weights(path):
            return _remote(scheme or "", repository, revision, file.lstrip("/"), usual)
    raise CheckpointError(f"{path} does not exist. Give a checkpoint's folder or file, or a Hub id such as owner/name.")
