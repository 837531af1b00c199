"""Reads a recipe into one job for each model, target and weight format."""

import difflib
import itertools
import math
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tscompile import drafts, targets
from tscompile.errors import BuildError
from tscompile.packaging import FORMATS
from tscompile.packaging.pins import PINS
from tscompile.quant.options import Lossy
from tscompile.quant.recipe import QUANTS

UNQUANTIZED = "none"
NO_DRAFT = ("draft", drafts.NO_DRAFT)
MATRIX = {"targets": list, "quant": list}
REVISIONS = {"source": "revision", "lora": "lora_revision", "draft": "draft_revision"}  # of the models that a job names
BUILD = {
    **{"name": str, "source": str, "revision": str, "lora": str, "lora_revision": str, "kv_dtype": str, "bits": float},
    **{"calibration": Path, "calibrate": bool, "max_context": int, "fusion_depth": int, "schedules": Path},
    **{"draft": str, "draft_revision": str, "tp": int, "expert_loads": Path, "reference": bool},
    **{"sparse_attention": int, "max_sequences": int},
}
AFTER = {"verify": str, "text": Path, "tokens": int, "max_kl": float, "max_mb": float, "package": list, "machine": str}
KINDS: dict[str, type] = MATRIX | BUILD | AFTER
CHOICES: dict[str, tuple[str, ...]] = {
    "quant": (UNQUANTIZED, *QUANTS),
    "verify": ("auto", "weights", "none"),
    "package": tuple(FORMATS),
    "machine": tuple(PINS),
}
WRITTEN_AS: dict[type, list[type]] = {Path: [str], float: [float, int]}
DESCRIPTIONS = {str: "text", Path: "a file's name", bool: "true or false", int: "a whole number", float: "a number"}
FILE_NAME = re.compile(r"\w[\w.+-]{0,99}")


@dataclass(frozen=True)
class Job:
    name: str  # the stem of its files
    targets: tuple[str, ...]
    build: dict[str, Any]  # `source`, the revisions, and arguments of `tscompile.build`
    after: dict[str, Any]  # its gates and packages

    @property
    def models(self) -> dict[str, Any]:
        return {key: value for key, value in self.build.items() if key in REVISIONS and (key, value) != NO_DRAFT}


def _suggest(word: str, known: Any) -> str:
    close = difflib.get_close_matches(word, known, 1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(known)}."


def _checked(key: str, value: Any, folder: Path) -> Any:
    kind = KINDS[key]
    if kind is list:
        value = value if isinstance(value, list) else [value]
        if key in MATRIX and not value:
            raise BuildError(f"{key} is empty. Give at least one, or leave it out.")
    elif type(value) not in WRITTEN_AS.get(kind, [kind]) or value == "":
        raise BuildError(f"{key} is {value!r}. Give {DESCRIPTIONS[kind]}.")
    elif kind in (int, float) and not (0 < value < math.inf or (key, value) == ("fusion_depth", 0)):
        raise BuildError(f"{key} is {value!r}. Give a number above 0.")
    for item in (value if kind is list else [value]) if key in CHOICES else ():
        if item not in CHOICES[key]:
            raise BuildError(f"{key} has {item!r}. Choose from: {', '.join(CHOICES[key])}.")
    if kind is Path and not (folder / value).is_file():
        raise BuildError(f"{key} names {folder / value}, which is not a file. Paths start at the recipe's folder.")
    if key in REVISIONS and (key, value) != NO_DRAFT:  # a path, or else a name on a hub
        return folder / value if (folder / value).exists() or value.startswith((".", "/")) else value
    return folder / value if kind is Path else float(value) if kind is float else value


def _settings(table: dict[str, Any], quant: str, folder: Path) -> dict[str, Any]:
    """A setting that is a table has a value for each weight format that it applies to."""
    settings = {}
    for key, value in table.items():
        if isinstance(value, dict) and key not in ("source", "quant"):
            if unknown := [name for name in value if name not in CHOICES["quant"]]:
                raise BuildError(f"{key} has a value for {unknown[0]!r}. {_suggest(unknown[0], CHOICES['quant'])}")
            value = value.get(quant)
        if value is not None:
            settings[key] = _checked(key, value, folder)
    return settings


def _expand(table: dict[str, Any], folder: Path) -> Iterator[Job]:
    if unknown := [key for key in table if key not in KINDS]:
        raise BuildError(f"there is no setting {unknown[0]!r}. {_suggest(unknown[0], KINDS)}")
    if "source" not in table:
        raise BuildError('it has no source. Add source = "owner/name", or a folder.')
    for quant in _checked("quant", table.get("quant", UNQUANTIZED), folder):
        settings = _settings(table, quant, folder)
        build = {key: settings[key] for key in BUILD if key in settings} | ({"quant": quant} if quant in QUANTS else {})
        Lossy(**{key: value for key, value in build.items() if key in Lossy.__dataclass_fields__})
        for model, revision in REVISIONS.items():
            if revision in settings and model not in settings:
                raise BuildError(f"{revision} has no use without {model}. Leave it out.")
        if "max_kl" in settings and settings.get("verify") == "none":
            raise BuildError('max_kl has no use with verify = "none". Leave out one of them.')
        source = settings["source"]
        stem = (settings.get("name") or (source.resolve().name if isinstance(source, Path) else source)).split("/")[-1]
        if not FILE_NAME.fullmatch(stem):
            raise BuildError(f"{stem!r} cannot start a file's name. Give a name of letters, digits, dots and dashes.")
        for group in settings.get("targets", ["host"]):
            asked = group if group and isinstance(group, list) else [group]
            names = tuple(dict.fromkeys(targets.find(str(name)).name for name in asked))
            name = "-".join([stem, "+".join(names), *[quant] * (quant in QUANTS)])
            yield Job(name, names, build, {key: settings[key] for key in AFTER if key in settings})


def read_jobs(path: Path) -> list[Job]:
    """Every fault that needs no download is found here, before any build starts."""
    try:
        shared = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise BuildError(f"cannot read {path}: {error.strerror}. Give a recipe's TOML file.") from None
    except UnicodeDecodeError:
        raise BuildError(f"{path} is not UTF-8. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise BuildError(f"{path} is not valid TOML: {error}. Mend that line.") from None
    models, jobs = shared.pop("model", None), list[Job]()
    if not (models and isinstance(models, list) and all(isinstance(model, dict) for model in models)):
        raise BuildError(f"{path} lists no models. Start each with a line [[model]].")
    for number, model in enumerate(models, 1):
        try:
            jobs += _expand(shared | model, path.parent.absolute())
        except BuildError as error:
            raise BuildError(f"in model {number} of {path}, {error}") from None
    for first, second in itertools.pairwise(sorted(job.name for job in jobs)):
        if first == second:
            raise BuildError(f"{path} builds {first} twice. Remove one, or give its model another name.")
    return jobs
