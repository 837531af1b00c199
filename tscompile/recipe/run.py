"""Builds a recipe's jobs. An artifact reaches the output folder, and is packaged, only once it passes its gates."""

import logging
import math
from functools import cache, partial
from pathlib import Path
from typing import Any

import tsrun
from tscompile import provenance
from tscompile.checkpoint.source import ADAPTER_FILES, COMMIT, MODEL_FILES, locate
from tscompile.commands.options import TOKENS
from tscompile.driver import build
from tscompile.evaluation import verify_weights
from tscompile.frontend import read_source
from tscompile.packaging import choose_machine, package
from tscompile.recipe.jobs import REVISIONS, Job, read_jobs
from tscompile.recipe.ledger import Ledger
from tscompile.recipe.lock import Lock
from tscompile.verify import verify
from tsrun.artifact import Artifact

log = logging.getLogger("tscompile")

STATE = ".tscompile"  # in the output folder: the ledger, and artifacts that have not passed
EXTRAS = {"lora": ADAPTER_FILES, "draft": MODEL_FILES}  # a build takes no revision for these, so it gets their files
SUFFIXES = {"exe": ".run", "oci": ".oci.tar"}


def _identity(model: str | Path, revision: str | None, max_context: int | None) -> Any:
    """A commit stands for its files, so an unchanged Hub model is not downloaded again."""
    if isinstance(model, str) and COMMIT.fullmatch(revision or ""):
        return [model, revision]
    location = read_source(model, max_context, False, revision).locations["model"]
    origin, licences = provenance.describe(location)
    return [location.name, origin, repr(licences)]


def _runs_here(artifact: Path, target: str) -> bool:
    try:
        tsrun.load(artifact, device=target).close()
    except tsrun.HardwareError:
        return False
    return True


def _file(path: Path, folder: Path, sha256: str) -> dict[str, Any]:
    return {"path": str(path.relative_to(folder)), "bytes": path.stat().st_size, "sha256": sha256}


class Run:
    def __init__(self, folder: Path) -> None:
        self._folder, self._ledger, self._identity = folder, Ledger(folder / STATE), cache(_identity)

    def _build(self, job: Job, options: dict[str, Any]) -> tuple[Path, str, bool]:
        model, extras = job.build["source"], [key for key in EXTRAS if key in job.models]
        files = {key: provenance.describe(locate(options[key], usual=EXTRAS[key]))[0] for key in extras}
        inputs = [job.targets, options | files, self._identity(model, options["revision"], options.get("max_context"))]
        places = [folder / f"{job.name}.tsa" for folder in (self._folder, self._folder / STATE)]
        return self._ledger.make(inputs, places, partial(build, model, targets=job.targets, progress=True, **options))

    def _accuracy(self, job: Job, artifact: Path, sha256: str, target: str, options: dict[str, Any]) -> dict[str, Any]:
        runs = job.after.get("verify", "auto") == "auto" and _runs_here(artifact, target)
        text, tokens = job.after.get("text"), job.after.get("tokens", TOKENS)
        if not (found := self._ledger.recall(inputs := [sha256, target, runs, text, tokens])):
            check = partial(verify, emulate=False) if runs else partial(verify_weights)
            sources = {"revision": options["revision"], "lora": options.get("lora")}
            verdict = check(artifact, job.build["source"], text, tokens, device=target, **sources)
            worst = max(verdict.paths.values(), key=lambda path: path.mean_kl)
            found = {"target": target, "method": "run" if runs else "weights", "limit": verdict.max_kl}
            found |= {"value": worst.mean_kl if math.isfinite(worst.mean_kl) else None, "top1": worst.top1}
            self._ledger.record(inputs, found)
        return {"gate": "max_kl", **found, "limit": job.after.get("max_kl", found["limit"])}

    def _gates(self, job: Job, artifact: Path, sha256: str, options: dict[str, Any]) -> list[dict[str, Any]]:
        targets = job.targets if job.after.get("verify") != "none" else ()
        gates = [self._accuracy(job, artifact, sha256, target, options) for target in targets]
        if "max_mb" in job.after:
            gates.append({"gate": "max_mb", "value": artifact.stat().st_size / 1e6, "limit": job.after["max_mb"]})
        return [gate | {"passed": gate["value"] is not None and gate["value"] <= gate["limit"]} for gate in gates]

    def _package(self, job: Job, artifact: Path, sha256: str, format: str) -> dict[str, Any]:
        with Artifact(artifact) as opened:
            machine = choose_machine(opened, job.after.get("machine"))
        write = partial(package, artifact, format=format, machine=machine)
        place = self._folder / (job.name + SUFFIXES[format])
        path, digest, _ = self._ledger.make([sha256, format, machine], [place], write)
        return {"format": format, "machine": machine} | _file(path, self._folder, digest)

    def _steps(self, job: Job, revisions: dict[str, str | None], result: dict[str, Any]) -> None:
        options = {key: value for key, value in job.build.items() if key not in ("source", *REVISIONS.values())}
        options["revision"] = revisions["source"]
        for key in EXTRAS.keys() & revisions:
            options[key] = locate(options[key], revisions[key], EXTRAS[key]).weights
        path, sha256, fresh = self._build(job, options)
        with Artifact(path) as artifact:
            result["licence"] = artifact.manifest["sources"]["model"]["licence"]
        result["gates"] = self._gates(job, path, sha256, options)
        passed = all(gate["passed"] for gate in result["gates"])
        if passed != (path.parent == self._folder):
            for suffix in SUFFIXES.values():  # they hold an artifact that is about to leave the output folder
                (self._folder / (job.name + suffix)).unlink(missing_ok=True)
        path = path.replace(self._folder / ("" if passed else STATE) / path.name)
        result["artifact"] = _file(path, self._folder, sha256)
        for format in job.after.get("package", ()) if passed else ():
            result["packages"].append(self._package(job, path, sha256, format))
        result["status"] = "rejected" if not passed else "built" if fresh else "up to date"

    def job(self, job: Job, revisions: dict[str, str | None]) -> dict[str, Any]:
        """A failure is recorded, and the other jobs go on."""
        source = job.build["source"]
        result: dict[str, Any] = {"name": job.name, "status": "failed", "error": None}
        result |= {
            "source": source if isinstance(source, str) else None,
            "revision": revisions["source"],
            "licence": None,
        }
        result |= {
            "targets": job.targets,
            "quant": job.build.get("quant"),
            "artifact": None,
            "gates": [],
            "packages": [],
        }
        log.info(job.name)
        try:
            self._steps(job, revisions, result)
        except (tsrun.Error, OSError) as error:
            result["error"] = str(error)
        return result


def run_recipe(recipe: Path, folder: Path, locked: bool = False, update: bool = False) -> dict[str, Any]:
    jobs, lock = read_jobs(recipe), Lock(recipe, locked, update)
    pins = [{key: lock.pin(model, job.build.get(REVISIONS[key])) for key, model in job.models.items()} for job in jobs]
    lock.save()
    builds = list(map(Run(folder).job, jobs, pins))
    return {"passed": all(build["status"] in ("built", "up to date") for build in builds), "builds": builds}
