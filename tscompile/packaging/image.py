"""An OCI image as an archive, in three layers: glibc, the runtime and the artifact."""

import hashlib
import tempfile
from pathlib import Path
from typing import IO, Any

from tscompile.packaging import conda, runtime, tar
from tscompile.writer import to_json
from tsrun.artifact import Artifact
from tsrun.server.settings import Settings

SIGNATURE = b"oci-layout\0"
MEDIA = "application/vnd.oci.image."
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
MODEL = "model.tsa"
USER = 65532
FILES = {
    "etc/passwd": f"root:x:0:0::/:/sbin/nologin\ntsrun:x:{USER}:{USER}::/:/sbin/nologin\n",
    "etc/group": f"root:x:0:\ntsrun:x:{USER}:\n",
    "etc/nsswitch.conf": "hosts: files dns\n",
}
# NVIDIA's container toolkit reads the first two and mounts the driver. Some clusters mount it in the last place.
ENVIRONMENT = (
    "NVIDIA_VISIBLE_DEVICES=all",
    "NVIDIA_DRIVER_CAPABILITIES=compute,utility",
    "LD_LIBRARY_PATH=/usr/local/nvidia/lib64",
)


def _system(machine: str) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        root, sysroot = Path(scratch), f"{machine}-conda-linux-gnu/sysroot"
        conda.install(machine, "glibc", root, "lib64/*.so.?", within=sysroot)
        (root / "lib").symlink_to("lib64")
        for folder in ("dev", "etc", "proc", "sys", "usr/lib64"):
            (root / folder).mkdir(parents=True)
        for name, text in FILES.items():
            (root / name).write_text(text)
        return tar.of_folder(root, ".")


def _settings(artifact: Artifact) -> dict[str, Any]:
    manifest, port = artifact.manifest, Settings().port
    labels = {"title": manifest["model"]["name"]}
    if source := manifest.get("sources", {}).get("model"):
        labels |= {"revision": source["revision"] or "", "licenses": source["licence"] or ""}
    return {
        "User": f"{USER}:{USER}",
        "Entrypoint": [f"/tsrun/{runtime.PYTHON}", *runtime.ARGUMENTS, f"/{MODEL}"],
        "Cmd": ["serve", "--host", "0.0.0.0"],
        "ExposedPorts": {f"{port}/tcp": {}},
        "Env": ENVIRONMENT,
        "Labels": {f"org.opencontainers.image.{name}": value for name, value in labels.items() if value},
    }


def write(file: IO[bytes], artifact: Artifact, machine: str) -> None:
    def blob(kind: str, *content: bytes | memoryview) -> dict[str, Any]:
        digest = hashlib.sha256()
        for piece in content:
            digest.update(piece)
        file.writelines(tar.member(f"blobs/sha256/{digest.hexdigest()}", content))
        return {"mediaType": MEDIA + kind, "digest": f"sha256:{digest.hexdigest()}", "size": sum(map(len, content))}

    file.writelines(tar.member("oci-layout", [to_json({"imageLayoutVersion": "1.0.0"})]))
    layers = [
        blob("layer.v1.tar", _system(machine)),
        blob("layer.v1.tar", runtime.archive(machine)),
        blob("layer.v1.tar", *tar.member(MODEL, [memoryview(artifact.mapping)]), tar.END),
    ]
    platform = {"architecture": ARCHITECTURES[machine], "os": "linux"}
    content = {"type": "layers", "diff_ids": [layer["digest"] for layer in layers]}
    config = blob("config.v1+json", to_json(platform | {"config": _settings(artifact), "rootfs": content}))
    manifest = {"schemaVersion": 2, "mediaType": f"{MEDIA}manifest.v1+json", "config": config, "layers": layers}
    image = blob("manifest.v1+json", to_json(manifest))
    image |= {"platform": platform, "annotations": {"org.opencontainers.image.ref.name": "latest"}}
    file.writelines(tar.member("index.json", [to_json({"schemaVersion": 2, "manifests": [image]})]))
    config_path, *paths = (f"blobs/{part['digest'].replace(':', '/')}" for part in (config, *layers))
    file.writelines(tar.member("manifest.json", [to_json([{"Config": config_path, "Layers": paths}])]))  # Docker's
    file.write(tar.END)
